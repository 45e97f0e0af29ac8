import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from ray_ckpt.workloads.server import hub
from ray_ckpt.workloads.server.errors import Declined
from sglang_ext.plan import models
from tests.support.hub import Hub

NAME = "team/model"
FILES = ["config.json", "code.py", "model.safetensors", "pytorch_model.bin", "original/all.pth"]


@pytest.fixture
def server(tmp_path):
    for name in FILES:
        (tmp_path / "repo" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "repo" / name).write_text(name)
    with closing(Hub(NAME, tmp_path / "repo")) as server:
        yield server


@pytest.fixture
def env(server, tmp_path):
    return {**server.environment(tmp_path / "hf"), "HF_TOKEN": server.token}


def download(env, **values):
    """In a process of its own: huggingface_hub reads its settings once."""
    code = (
        "import json, os, sys; from sglang_ext.plan import hub, models\n"
        "for repo in hub.resolve(models(json.loads(sys.argv[1])), dict(os.environ)):\n"
        "    hub.download(repo, None, None, show_progress=False)"
    )
    flags = json.dumps({"model_path": NAME, **values})
    subprocess.run([sys.executable, "-c", code, flags], env={**os.environ, **env}, check=True)


def resolve(env, **values):
    (repo,) = hub.resolve(models({"model_path": NAME, **values}), env)
    return repo.commit


def test_one_kind_of_weights_is_downloaded_and_the_cache_then_stands_in(server, env):
    download(env)
    assert sorted(server.downloads) == ["code.py", "config.json", "model.safetensors"]

    downloaded, server.commit = server.commit, "a" * 40
    assert resolve(env) == "a" * 40
    assert resolve({**env, "HF_HUB_OFFLINE": "1"}) == downloaded
    server.close()
    assert resolve(env) == downloaded


def test_other_weights_do_where_there_are_no_safetensors(server, env):
    (server.folder / "model.safetensors").unlink()
    download(env)
    assert "pytorch_model.bin" in server.downloads


def test_dummy_weights_need_no_download(server, env):
    download(env, load_format="dummy")
    assert sorted(server.downloads) == ["code.py", "config.json"]


def test_a_commit_or_a_folder_needs_no_request(server, env, tmp_path, monkeypatch):
    assert resolve(env, revision="b" * 40) == "b" * 40
    monkeypatch.chdir(tmp_path)
    for path in ("repo", "./absent", "/absent/model"):
        assert hub.resolve(models({"model_path": path}), env) == []
    assert server.requests == []


def test_the_token_can_come_from_its_file(server, env, tmp_path):
    del env["HF_TOKEN"]
    with pytest.raises(Declined, match="HF_TOKEN"):
        resolve(env)
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(f"{server.token}\n")
    assert resolve(env) == server.commit


@pytest.mark.parametrize(
    "values",
    [
        {"tokenizer_path": NAME},
        {"speculative_draft_model_path": NAME},
        {"lora_paths": ["--lora-paths", ["/local", f"one={NAME}"]]},
        {"lora_paths": ["--lora-paths", [f'{{"lora_name": "a", "lora_path": "{NAME}"}}']]},
    ],
)
def test_other_flags_name_repositories_too(server, env, values):
    assert resolve(env, model_path="/local", **values) == server.commit

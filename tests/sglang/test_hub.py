from contextlib import closing

import pytest

from ray_ckpt.inputs.errors import InputsChanged
from ray_ckpt.workloads.server import hub
from ray_ckpt.workloads.server.errors import Declined
from sglang_ext.flags import parse
from sglang_ext.plan import models
from tests.support.hub import Hub

NAME = "team/model"


@pytest.fixture
def server(tmp_path):
    with closing(Hub(NAME, tmp_path / "repo")) as server:
        yield server


@pytest.fixture
def env(server, tmp_path):
    return {**server.environment(tmp_path / "hf"), "HF_TOKEN": server.token}


def write_ref(cache, commit):
    (refs := cache / "models--team--model/refs").mkdir(parents=True, exist_ok=True)
    (refs / "main").write_text(commit)


def resolve(env, *flags):
    (repo,) = hub.resolve(models(parse([NAME, *flags])), env)
    return repo.commit


def test_the_cache_stands_in_for_a_hub_that_cannot_be_asked(server, env, tmp_path):
    write_ref(tmp_path / "hf/hub", server.commit)
    downloaded, server.commit = server.commit, "a" * 40
    assert resolve(env) == "a" * 40
    assert resolve({**env, "HF_HUB_OFFLINE": "1"}) == downloaded
    server.close()
    assert resolve(env) == downloaded


@pytest.mark.parametrize("cache", ["hf/hub", "weights"])
def test_a_server_that_loaded_another_commit_is_not_captured(server, env, tmp_path, cache):
    repos = hub.resolve(models(parse([NAME])), env)
    write_ref(tmp_path / cache, server.commit)
    hub.check_loaded(repos, env, str(tmp_path / "weights"))

    write_ref(tmp_path / cache, "a" * 40)
    with pytest.raises(InputsChanged, match=f"{server.commit}.*{'a' * 40}"):
        hub.check_loaded(repos, env, str(tmp_path / "weights"))


def test_a_commit_or_a_folder_needs_no_request(server, env, tmp_path, monkeypatch):
    assert resolve(env, "--revision", "b" * 40) == "b" * 40
    monkeypatch.chdir(tmp_path)
    (tmp_path / "repo").mkdir()
    for path in ("repo", "./absent", "/absent/model"):
        assert hub.resolve(models(parse([path])), env) == []
    assert server.requests == []


def test_the_token_can_come_from_its_file(server, env, tmp_path):
    del env["HF_TOKEN"]
    with pytest.raises(Declined, match="HF_TOKEN"):
        resolve(env)
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text(f"{server.token}\n")
    assert resolve(env) == server.commit


@pytest.mark.parametrize(
    "flags",
    [
        ["--tokenizer-path", NAME],
        ["--speculative-draft-model-path", NAME],
        ["--lora-paths", "/local", f"one={NAME}"],
        ["--lora-paths", f'{{"lora_name": "a", "lora_path": "{NAME}"}}'],
    ],
)
def test_other_flags_name_repositories_too(server, env, flags):
    assert resolve(env, "--model-path=/local", *flags) == server.commit

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.hub import Hub

SCRIPT = Path(__file__).parent.parent / "scripts/get-models.py"


@pytest.fixture
def hub(tiny_model):
    with closing(Hub("team/model", tiny_model)) as hub:
        yield hub


def get_model(hub, home):
    env = {**os.environ, **hub.environment(home), "HF_TOKEN": hub.token}
    command = [sys.executable, SCRIPT, hub.name, "--pause=0.01"]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("part", ["/api/models/", "model.safetensors"])
def test_a_brief_404_is_retried(hub, tmp_path, part):
    hub.is_missing = lambda path: part in path and sum(part in one for one in hub.requests) <= 2
    done = get_model(hub, tmp_path)
    assert (done.returncode, "Retrying" in done.stderr) == (0, True), done.stderr
    assert sorted(os.listdir(done.stdout.strip())) == sorted(hub.files())


def test_a_lasting_404_names_the_model_and_the_fix(hub, tmp_path):
    hub.is_missing = lambda path: True
    done = get_model(hub, tmp_path)
    assert done.returncode == 1
    assert "Cannot download team/model" in done.stderr and "HF_ENDPOINT" in done.stderr
    assert "Traceback" not in done.stderr
    assert "make demo MODEL=" in done.stderr

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.container import inside

pytestmark = [pytest.mark.slow, pytest.mark.long]
DEMO = Path(__file__).parent.parent / "examples/demo.py"


def demo(*flags, prefix=(), **env):
    command = [*prefix, sys.executable, str(DEMO), "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    assert done.returncode == 0, done.stderr
    first, second = json.loads(done.stdout.splitlines()[-1])
    assert first["replica"] != second["replica"]
    assert first["tokens"] == second["tokens"]
    return first, second


def assert_copy(first, second):
    assert (first["origin"], second["origin"]) == ("captured", "restored"), second["reason"]
    assert first["drawn"] == second["drawn"]


def test_the_second_replica_is_a_copy_of_the_first(tiny_model):
    assert_copy(*demo("--model", tiny_model))


def test_the_default_model_answers_the_question():
    first, second = demo()
    assert_copy(first, second)
    assert "Paris" in second["answer"]


def test_without_criu_it_serves_and_says_why():
    for report in demo(RAY_CKPT_CRIU="/no/criu"):
        assert report["origin"] == "cold"
        assert "Install CRIU" in report["reason"]
        assert "Paris" in report["answer"]


def test_without_root_it_serves_and_says_why():
    with tempfile.TemporaryDirectory() as work:  # short, for the paths of Ray's sockets
        for report in demo(prefix=inside("--work", work, "--user")):
            assert report["origin"] == "cold"
            assert "passwordless sudo" in report["reason"]
            assert "Paris" in report["answer"]

"""The commands of docs/recipes.md. Each restores, and gives what it gives without a snapshot.

They use a GPU if there is one.
"""

import os
import shlex
import subprocess
import sys

import pytest

from tests.support import generated_pipeline
from tests.support.manual import PROJECT, blocks, opening_example

pytestmark = pytest.mark.long


def each_start(example, folder, *options):
    """Yields the output of the example without a snapshot, as it is captured, and restored."""
    _, script, *words = shlex.split(example)
    for mode, origin in (("off", "cold"), ("auto", "captured"), ("require", "restored")):
        done = subprocess.run(
            [sys.executable, PROJECT / script, *words, *options],
            env={**os.environ, "RAY_CKPT_MODE": mode},
            cwd=folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        print(started := done.stdout.splitlines()[0])
        assert origin in started
        yield done.stdout


def test_whisper(tmp_path):
    speech = ["espeak-ng", "-s", "130", "-w", tmp_path / "speech.wav", "The weather is nice today."]
    subprocess.run(speech, check=True)
    example = opening_example("docs/recipes.md")
    outputs = each_start(example, tmp_path, "--model=openai/whisper-tiny")
    (text,) = {output.splitlines()[-1] for output in outputs}
    assert "today" in text  # the smallest model mishears some of a synthetic voice


def test_diffusers(tmp_path):
    model = tmp_path / "model"
    has_gpu = os.path.exists("/dev/nvidiactl")
    script = f"import {generated_pipeline.__name__} as it; it.write({str(model)!r}, {has_gpu})"
    subprocess.run([sys.executable, "-c", script], cwd=PROJECT, check=True)
    pictures = set()
    for _ in each_start(blocks("docs/recipes.md", "sh")[1], tmp_path, f"--model={model}"):
        pictures.add((tmp_path / "picture.png").read_bytes())
        (tmp_path / "picture.png").unlink()
    (picture,) = pictures
    assert len(picture) > 2000  # a blank one would be smaller

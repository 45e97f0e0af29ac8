"""A snapshot that no longer restores is replaced, and stays for the nodes on which it works."""

import os

import pytest

from ray_ckpt.lifecycle import successors
from ray_ckpt.store.repository import Repository
from tests.support.scripted import Script
from tests.support.snapshots import SECRET

# What the canary reads is ignored, as a kernel's behaviour is no input.
SOURCE = "canary = lambda: os.environ['KERNEL']"


@pytest.fixture
def become(monkeypatch, tmp_path):
    def become(node, kernel):
        monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / node))
        monkeypatch.setenv("KERNEL", kernel)

    return become


def stored():
    return list(Repository(os.environ["RAY_CKPT_STORE"]).manifests())


@pytest.mark.parametrize("through_cache", [False, pytest.param(True, marks=pytest.mark.long)])
def test_new_nodes_get_a_successor_and_old_ones_keep_theirs(become, monkeypatch, through_cache):
    monkeypatch.setenv("RAY_CKPT_KEY", SECRET * through_cache)
    old, new = (Script(SOURCE, ignore="KERNEL") for _ in range(2))
    become("a", "old")
    old.capture()
    become("b", "new")
    assert "the canary's result differs" in new.miss()[0]
    become("c", "new")
    new.restore()
    for node in ("a", "d"):  # d tries the successor first
        become(node, "old")
        with old.start() as engine:
            assert (engine.info.origin, engine.call("get", "token")) == ("restored", old.token)
    successor, first = stored()
    assert (successor.replaces, first.replaces) == ((first.id,), ())


def test_a_fleet_captures_at_most_one_successor_in_an_interval(become, monkeypatch):
    script = Script(SOURCE, ignore="KERNEL")
    for name in ("a", "b"):
        become(name, name)
        script.capture()
    become("c", "c")
    with script.start() as engine:
        assert (engine.info.origin, engine.info.cause) == ("cold", "restore_failed")
        assert "Another is captured in 60 minutes" in engine.info.reason
    assert len(stored()) == 2
    monkeypatch.setattr(successors, "INTERVAL_SECONDS", 0)
    assert "a short while ago" in script.miss()[0]
    script.restore()


def test_an_image_that_a_new_criu_rejects_is_replaced(monkeypatch, tmp_path):
    script = Script("")
    script.capture()
    real, criu = os.environ["RAY_CKPT_CRIU"], tmp_path / "criu"
    # It restores nothing until it has dumped something itself.
    criu.write_text(
        f'#!/bin/sh\n[ "$1" = dump ] && touch "$0.dumped"\n'
        f'[ "$1" = restore ] && [ ! -e "$0.dumped" ] && exit 1\nexec "{real}" "$@"\n'
    )
    criu.chmod(0o755)
    monkeypatch.setenv("RAY_CKPT_CRIU", str(criu))
    assert "CRIU could not restore" in script.miss()[0]
    script.restore()

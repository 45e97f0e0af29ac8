import logging
import os

import pytest

from ray_ckpt import CheckpointError, Engine
from ray_ckpt.errors import ConfigError
from ray_ckpt.store.repository import Repository
from tests.support.subjects import Meddler, Moody, Plain, Uncopyable, Unsteady


def stored():
    return list(Repository(os.environ["RAY_CKPT_STORE"]).manifests())


def started(*args, **options):
    with Engine.start(*args, **options) as engine:
        return engine.info, engine.call("identify")


def test_the_first_start_captures_and_later_ones_restore(caplog):
    caplog.set_level(logging.INFO, "ray_ckpt")
    first, token = started(Plain)
    assert first.origin == "captured"
    for mode in ("auto", "restore", "require"):
        info, same = started(Plain, mode=mode)
        assert (info.origin, info.key, info.reason, same) == ("restored", first.key, None, token)
    off, other = started(Plain, mode="off")
    assert off.origin == "cold"
    assert other != token
    assert len(stored()) == 1
    assert len(caplog.messages) == 5
    assert "origin=restored" in caplog.messages[1]


def test_restore_mode_never_captures():
    info, _ = started(Plain, mode="restore")
    assert (info.origin, info.cause) == ("cold", "miss")
    assert not stored()


def test_require_mode_says_how_the_nearest_snapshot_differs():
    started(Plain, version="1")
    with pytest.raises(CheckpointError, match=r"require.*differs.*version"):
        Engine.start(Plain, version="2", mode="require")


def test_a_wrong_mode_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_CKPT_MODE", "requrie")
    with pytest.raises(ConfigError, match=r"RAY_CKPT_MODE.*auto, restore, require, off"):
        Engine.start(Plain)


@pytest.mark.parametrize(
    ("script", "said"),
    [(None, "not a program"), ("echo Version: 3.17.1", "3.17.1, which is too old")],
)
@pytest.mark.parametrize("snapshot_exists", [False, True])
def test_without_a_usable_criu_it_serves_cold(
    script, said, snapshot_exists, tmp_path, monkeypatch, caplog
):
    if snapshot_exists:
        started(Plain)
    criu = tmp_path / "criu"
    if script:
        criu.write_text(f'#!/bin/sh\n{script}\n[ "$1" = --version ]\n')
        criu.chmod(0o755)
    monkeypatch.setenv("RAY_CKPT_CRIU", str(criu))
    caplog.clear()
    info, _ = started(Plain)
    assert (info.origin, info.cause) == ("cold", "unsupported")
    (line,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert said in line
    assert "Install CRIU 4.2" in line


def test_a_wrong_canary_is_remembered_here_and_invalidates_nothing(tmp_path, monkeypatch):
    flag = tmp_path / "flag"
    _, token = started(Moody, (str(flag),))
    flag.touch()
    info, other = started(Moody, (str(flag),), mode="restore")
    assert (info.origin, info.cause) == ("cold", "restore_failed")
    assert "canary" in info.reason
    assert other != token

    flag.unlink()
    assert "a short while ago" in started(Moody, (str(flag),), mode="restore")[0].reason
    monkeypatch.setenv("RAY_CKPT_CACHE_DIR", str(tmp_path / "another node"))
    assert started(Moody, (str(flag),))[1] == token


def test_an_unsteady_canary_prevents_the_capture_and_is_remembered():
    info, _ = started(Unsteady)
    assert info.origin == "cold"
    assert "two different results" in info.reason
    assert "a short while ago" in started(Unsteady)[0].reason
    assert not stored()


def test_when_the_copy_fails_the_original_serves_and_nothing_is_published():
    with Engine.start(Uncopyable) as engine:
        assert engine.info.origin == "cold"
        assert "not at home" in engine.info.reason
        assert engine.call("run", "self.resumed")
    assert not stored()


def test_a_failed_restore_leaves_criu_s_log_in_the_store(tmp_path, monkeypatch):
    started(Plain)
    real, broken = os.environ["RAY_CKPT_CRIU"], tmp_path / "criu"
    fail = '[ "$1" = restore ] && set -- "$@" --images-dir /no/such/folder'
    broken.write_text(f'#!/bin/sh\n{fail}\nexec "{real}" "$@"\n')
    broken.chmod(0o755)
    monkeypatch.setenv("RAY_CKPT_CRIU", str(broken))
    info, _ = started(Plain, mode="restore")
    assert (info.origin, info.cause) == ("cold", "restore_failed")
    (log,) = (tmp_path / "store").rglob("*.log")
    assert str(log) in info.reason
    assert "/no/such/folder" in log.read_text()


def test_a_dependency_that_changes_during_the_start_prevents_the_capture(tmp_path):
    weights = tmp_path / "weights"
    weights.write_text("old")
    info, _ = started(Meddler, (str(weights),), depends_on=weights)
    assert (info.origin, info.cause) == ("cold", "inputs_changed")
    assert not stored()

"""What starts tell the store, and what they say of it."""

import logging
import os

import pytest

from ray_ckpt import Engine
from ray_ckpt.errors import StoreError
from ray_ckpt.store.inventory import list_items
from ray_ckpt.store.repository import Repository
from tests.support.cli import cli  # noqa: F401
from tests.support.s3 import bucket, s3_server  # noqa: F401
from tests.support.scripted import Script
from tests.support.snapshots import SECRET


class Drawn:
    def __init__(self):
        self.value = os.urandom(8)

    def get(self):
        return self.value


def last_used():
    (item,) = list_items(Repository(os.environ["RAY_CKPT_STORE"]).catalog)
    return item.last_used


def test_a_restore_counts_as_a_use_and_an_empty_store_is_named(tmp_path):
    with Engine.start(Drawn) as engine:
        assert f"{tmp_path}/store is new or empty" in engine.info.reason
    captured = last_used()
    Engine.start(Drawn, mode="require").close()
    assert last_used() > captured


def test_a_node_without_the_sealing_key_serves_cold_and_stores_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_KEY", SECRET)
    Engine.start(Drawn).close()
    monkeypatch.delenv("RAY_CKPT_KEY")
    before = sorted((tmp_path / "store").rglob("*"))
    with Engine.start(Drawn) as engine:
        assert (engine.info.origin, len(engine.call("get"))) == ("cold", 8)
        assert "this node has no RAY_CKPT_KEY" in engine.info.reason
    assert sorted((tmp_path / "store").rglob("*")) == before


def test_a_store_of_another_user_is_not_used_and_everything_says_why(
    tmp_path,
    monkeypatch,
    caplog,
    cli,  # noqa: F811
):
    with Engine.start(Drawn) as engine:
        drawn = engine.call("get")
    os.chown(tmp_path / "store", 4321, -1)
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "store").rglob("*")}
    caplog.set_level(logging.INFO, "ray_ckpt")
    caplog.clear()
    with Engine.start(Drawn) as engine:
        assert (engine.info.origin, engine.info.cause) == ("cold", "store")
        assert engine.call("get") != drawn
        reason = engine.info.reason
    (line,) = caplog.messages
    assert all(way in line for way in ("RAY_CKPT_KEY", "keygen", "RAY_CKPT_TRUST_STORE=1"))
    with pytest.raises(StoreError, match="belongs to the user 4321"):
        Engine.start(Drawn, mode="require")
    assert cli("explain", f"{__name__}:Drawn", "--json").json[0]["reason"] == reason
    checks = {it["check"]: it for it in cli("doctor", "--json").json}
    assert (checks["store"]["state"], checks["store"]["detail"]) == ("failed", reason)
    assert "a temporary store" in checks["snapshot"]["detail"]
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "store").rglob("*")} == before

    monkeypatch.setenv("RAY_CKPT_TRUST_STORE", "1")
    with Engine.start(Drawn, mode="require") as engine:
        assert engine.call("get") == drawn


@pytest.mark.slow
def test_no_secret_reaches_a_remote_store_by_default(bucket, monkeypatch):  # noqa: F811
    monkeypatch.delenv("RAY_CKPT_TRUST_STORE")
    with Engine.start(Drawn) as engine:
        assert (engine.info.origin, len(engine.call("get"))) == ("cold", 8)
        assert "it is remote" in engine.info.reason
    assert bucket.relay.requests == []


HOOK = """
def after_restore():
    with open('restored', 'a') as file:
        file.write(token + ' ')
"""
LEAVES_A_FILE = """
found_file = os.path.exists('made')
with open('made', 'w') as file:
    file.write('at the start')
"""


def remove_as_another_node():
    repository = Repository(os.environ["RAY_CKPT_STORE"])
    (manifest,) = repository.manifests()
    repository.catalog.remove(f"{manifest.key}/{manifest.id}")


@pytest.mark.slow
def test_nothing_of_a_snapshot_that_another_node_removed_runs(bucket, folder):  # noqa: F811
    script = Script(HOOK)
    script.capture()
    remove_as_another_node()
    (folder / "restored").unlink()
    assert "no snapshot yet" in script.miss()[0]
    assert (folder / "restored").read_text().split() == [script.token]


def test_a_snapshot_that_another_node_removed_puts_no_file_back(folder, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_KEY", SECRET)
    script = Script(LEAVES_A_FILE)
    script.capture()
    remove_as_another_node()
    (folder / "made").unlink()
    assert script.miss("found_file")[1] is False

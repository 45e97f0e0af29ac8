"""What starts tell the store, and what they say of it."""

import os

from ray_ckpt import Engine
from ray_ckpt.store.inventory import list_items
from ray_ckpt.store.repository import Repository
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

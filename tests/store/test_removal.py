"""A node does not use its cached copy of a snapshot that the store no longer has."""

import threading
from contextlib import closing

import pytest

from ray_ckpt.store.remote import store as cached_store
from ray_ckpt.store.remote.s3_files import S3Files
from tests.store.conftest import cached_blobs, stores
from tests.support.snapshots import KEY, contents, ids, publish, restore


def serve(repository, **fields):
    """Publish a snapshot, and report its use as a running replica does."""
    manifest = publish(repository, contents(), **fields)
    repository.mark_used(manifest, 30)
    return manifest


@stores("local-sealed", "s3")
@pytest.mark.parametrize("command", [["rm", KEY], ["gc", "--keep", 0]], ids=["rm", "gc"])
def test_the_next_start_on_any_node_misses(store, node, cli, tmp_path, command):
    serve(node("served"))
    restore(node("downloaded"))
    node("administrator")
    assert cli(*command).status == 0
    for name in ("served", "downloaded"):
        assert cached_blobs(tmp_path / name)
        assert ids(node(name)) == []
        assert cached_blobs(tmp_path / name) == []


@stores("local-sealed")
def test_a_running_replica_drops_the_copy_and_leaves_no_mark(store, node, tmp_path):
    manifest = serve(node("a"))
    node("b").catalog.remove(f"{KEY}/{manifest.id}")
    node("a").mark_used(manifest, 30)
    assert cached_blobs(tmp_path / "a") == store.files() == []


@stores("s3")
@pytest.mark.parametrize("filled_by", ["replica", "prefetch"])
def test_it_takes_one_request_and_no_client(store, node, cli, python, filled_by):
    serve(node("a"))
    if filled_by == "prefetch":
        node("b")
        assert cli("prefetch", KEY).status == 0
    store.relay.requests.clear()
    heavy = "{'fsspec', 'botocore', 'cryptography', 'http', 'ssl', 'asyncio'}"
    reader = python(f"restore(repository); print(sorted({heavy} & set(sys.modules)))")
    assert reader.stdout.read() == "[]\n"
    assert [method for method, _ in store.relay.requests] == ["HEAD"]


@stores("s3")
def test_the_caller_can_go_on_until_the_answer_comes(store, node):
    manifest = serve(node("a"))
    node("b").catalog.remove(f"{KEY}/{manifest.id}")
    release = threading.Event()
    store.relay.on_request = lambda *_: release.wait(60) and None
    with closing(next(node("a").candidates(KEY, defer_removal_check=True))) as snapshot:
        release.set()
        assert snapshot.was_removed()


@stores("s3")
@pytest.mark.parametrize("answer", [403, 404, 503])
def test_the_client_decides_when_the_saved_request_fails(store, node, answer):
    manifest = serve(node("a"))
    store.relay.on_request = lambda _, path: answer if "X-Amz-Signature" in path else None
    assert restore(node("a"))[0] != "store"
    node("b").catalog.remove(f"{KEY}/{manifest.id}")
    assert ids(node("a")) == []


@stores("s3")
def test_a_request_that_was_saved_for_another_server_is_not_sent(store, node, monkeypatch):
    serve(node("a"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.server.endpoint)
    store.relay.requests.clear()
    assert restore(node("a"))[0] != "store"
    assert store.relay.requests == []


@stores("s3")
def test_a_client_that_is_slow_to_load_is_no_outage(store, node, monkeypatch):
    manifest = publish(node("a"), contents())
    node("b").catalog.remove(f"{KEY}/{manifest.id}")
    connect = S3Files.connect

    def connect_late(files):
        threading.Event().wait(cached_store._ANSWER_SECONDS + 0.1)
        connect(files)

    monkeypatch.setattr(S3Files, "connect", connect_late)
    assert ids(node("a")) == []


@stores("s3")
@pytest.mark.parametrize("state", ["down", "stalled"])
def test_cached_snapshots_are_used_while_the_store_cannot_be_asked(store, node, monkeypatch, state):
    made = {serve(node("a"), inputs_digest=digest).id for digest in ("one", "two")}
    monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", "1")
    store.relay.state = state
    store.relay.requests.clear()
    candidates = node("a").candidates(KEY)
    with closing(next(candidates)) as first, closing(next(candidates)) as second:
        assert {first.manifest.id, second.manifest.id} == made
    assert store.relay.count("HEAD") <= 1, "a lookup waits for such a store only once"

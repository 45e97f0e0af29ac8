"""Stores across a network, which is slow, lossy or gone."""

import functools
import gc
import http.server
import os
import re
import shutil
import signal
import threading
import time
import uuid
from contextlib import closing

import pytest

from ray_ckpt.errors import StoreError
from ray_ckpt.store import layout
from ray_ckpt.store.repository import Repository
from tests.store.conftest import cached_blobs
from tests.support.s3 import READER
from tests.support.snapshots import (
    KEY,
    MIB,
    contents,
    finished,
    ids,
    publish,
    read,
    restore,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

# For tests in which other requests must succeed. On a busy machine, a healthy one can take 4 s.
SHORT_TIMEOUT = "10"


def fail_first(times, fault, method, part):
    """For Relay.on_request."""
    left = [fault] * times
    return lambda one, path: left.pop() if left and one == method and part in path else None


def test_a_listing_is_never_answered_from_memory(bucket, node):
    reader = node("b")
    first = publish(node("a"), contents())
    assert ids(reader) == [first.id]
    second = publish(node("a"), contents(), inputs_digest="other")
    assert ids(reader) == [second.id, first.id]


def test_the_manifest_is_written_last(bucket, node):
    publish(node("a"), contents())
    assert [path for verb, path in bucket.relay.requests if verb == "PUT"][-1].endswith("manifest")


def test_a_blob_is_handed_over_while_others_are_still_on_their_way(bucket, node):
    blobs = contents()
    manifest = publish(node("a"), blobs)
    release = threading.Event()
    bucket.relay.on_request = lambda _, path: "image.blob" in path and release.wait(60) and None
    with closing(next(node("b").candidates(KEY))) as snapshot:
        order = []
        for blob, fd in snapshot.fetch(manifest.blobs):
            os.close(fd)
            order.append(blob.name)
            if len(order) == 2:
                release.set()
    assert order[-1] == "image"


@pytest.mark.parametrize("direct", [True, False], ids=["presigned", "s3fs"])
@pytest.mark.parametrize("fault", ["cut", 503])
def test_a_download_outlasts_passing_faults(bucket, node, fault, direct):
    publish(node("a"), blobs := {"pages-0": os.urandom(9 * MIB)})
    bucket.relay.on_request = fail_first(3, fault, "GET", ".blob")
    assert restore(node("b", client_kwargs={} if direct else {"verify": True}))[1] == blobs
    assert bool(bucket.relay.count("GET", ".blob?X-Amz-")) == direct


def test_a_policy_against_presigned_urls_only_costs_speed(bucket, node):
    publish(node("a"), blobs := contents())
    bucket.relay.on_request = lambda _, path: 403 if "X-Amz-Signature" in path else None
    assert restore(node("b"))[1] == blobs


def test_one_frozen_connection_is_replaced(bucket, node, monkeypatch):
    publish(node("a"), blobs := contents())
    monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", SHORT_TIMEOUT)
    bucket.relay.on_request = fail_first(1, "stall", "GET", ".blob")
    assert restore(node("b"))[1] == blobs


@pytest.mark.parametrize("fault", ["cut", 503])
def test_an_upload_outlasts_passing_faults(bucket, node, fault):
    bucket.relay.on_request = fail_first(2, fault, "PUT", "partNumber=2")
    publish(node("a"), blobs := {"pages-0": os.urandom(9 * MIB)})
    assert restore(node("b"))[1] == blobs
    assert bucket.open_uploads() == []


@pytest.mark.parametrize("state", ["down", "stalled"])
def test_a_store_that_fails_is_an_error_and_never_a_hang(bucket, node, monkeypatch, state):
    publish(node("a"), blobs := contents())
    monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", SHORT_TIMEOUT)
    repository = node("b")
    with closing(next(repository.candidates(KEY))) as snapshot:
        bucket.relay.state = state
        snapshot.prefetch()
        with pytest.raises(StoreError, match="Check that it is up"):
            read(snapshot)
    monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", "0.5")
    with pytest.raises(StoreError, match="Check that it is up") as failed:
        ids(node("c"))
    assert bucket.relay.endpoint in str(failed.value) or "no progress" in str(failed.value)
    with pytest.raises(StoreError, match="Check that it is up"):
        node("c").draft(KEY, 1)
    monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", SHORT_TIMEOUT)
    assert restore(node("a"))[1] == blobs, "a cached snapshot needs no store"
    bucket.relay.state = "up"
    assert restore(repository)[1] == blobs


def test_a_failed_upload_is_reported_and_leaves_nothing(bucket, node, tmp_path):
    bucket.relay.on_request = fail_first(99, 403, "PUT", "partNumber=2")
    with pytest.raises(StoreError):
        publish(node("a"), contents() | {"pages-1": os.urandom(9 * MIB)})
    assert bucket.files() == bucket.open_uploads() == cached_blobs(tmp_path) == []


def test_a_stalled_upload_is_given_up(bucket, node, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", "1")
    bucket.relay.on_request = fail_first(99, "stall", "PUT", ".blob")
    with pytest.raises(StoreError, match="Check that it is up"):
        publish(node("a"), contents())
    assert ids(node("a")) == []
    held = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert [path for path in held if path.startswith(str(tmp_path)) and ".blob" in path] == []


@pytest.mark.parametrize("name", ["image.blob", "begun"])
def test_an_upload_that_was_collected_does_not_appear(bucket, node, name):
    draft, snapshot = finished(node("a"), contents())
    snapshot.close()

    def collect(method, path):
        if method == "GET" and f"{draft.id}%2F" in path:
            bucket.delete(f"{KEY}/{draft.id}/{name}")

    bucket.relay.on_request = collect
    with pytest.raises(StoreError, match="is missing from"):
        draft.publish().wait()
    assert ids(node("b")) == []


def test_a_writer_killed_during_its_upload_is_cleaned_up(bucket, node, python, monkeypatch):
    repository = node("a")
    bucket.relay.on_request = fail_first(99, "stall", "PUT", "partNumber=2")
    writer = python("publish(repository, contents() | {'pages-1': os.urandom(9 * MIB)})")
    eventually(lambda: bucket.relay.count("PUT", "partNumber=2"))
    assert restore(repository)[0] != "store", "its node need not wait for the upload"
    assert ids(node("b")) == []
    writer.kill()
    writer.wait()
    assert ids(repository) == [], "or the fleet would never get a snapshot from this node"
    assert bucket.open_uploads()

    monkeypatch.setattr(layout, "ABANDONED_SECONDS", 0)
    manifest = publish(repository, contents())
    assert all(manifest.id in name for name in bucket.files())
    assert bucket.open_uploads() == []


def test_replicas_on_a_node_share_one_download(bucket, node, python):
    publish(node("a"), contents(2 * MIB))
    stored = bucket.fs.du(bucket.root)
    node("b")
    release = threading.Event()
    bucket.relay.on_request = lambda _, path: ".blob" in path and release.wait(90) and None
    bucket.relay.answered.clear()
    code = (
        "s = next(repository.candidates(KEY)); s.head_start(); s.prefetch(); print(flush=True)\n"
        "print(len(read(s)), {'fsspec', 'botocore'} & set(sys.modules))"
    )
    # Containers have nothing in common but the folder.
    container = ["unshare", "--pid", "--mount", "--ipc", "--kill-child"] if os.getuid() == 0 else []
    readers = [python(code, container) for _ in range(10)]
    assert [reader.stdout.readline() for reader in readers] == ["\n"] * 10
    release.set()
    assert [reader.stdout.read() for reader in readers] == ["3 set()\n"] * 10
    assert bucket.relay.count("GET", ".blob") == 3
    assert stored < sum(bucket.relay.answered) < 1.02 * stored


@pytest.mark.long
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_download_is_taken_over(bucket, node, python, monkeypatch, tmp_path, fate):
    publish(node("a"), blobs := contents())
    node("b")
    bucket.relay.on_request = fail_first(3, "stall", "GET", ".blob")
    first = python("restore(repository)")
    eventually(lambda: bucket.relay.count("GET", ".blob") == 3)
    first.send_signal(fate)
    monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", SHORT_TIMEOUT)
    assert restore(node("b")) == ("store", blobs)
    assert [path.suffix for path in cached_blobs(tmp_path / "b")] == [".blob"] * 3


def test_a_snapshot_removed_during_a_restore_is_not_called_damaged(bucket, node):
    manifest = publish(node("a"), contents())
    with closing(next(node("b").candidates(KEY))) as snapshot:
        node("a").catalog.remove(f"{KEY}/{manifest.id}")
        with pytest.raises(StoreError, match="was removed"):
            read(snapshot)


def test_credentials_that_only_read(bucket, node):
    if not bucket.server.is_seaweedfs:
        pytest.skip("moto checks no credentials")
    publish(node("a"), blobs := contents())
    repository = node("b", **READER)
    assert restore(repository)[1] == blobs
    with pytest.raises(StoreError, match=r'refused access.*mode="restore"'):
        repository.draft(KEY, 1)
    with pytest.raises(StoreError, match="refused access") as caught:
        ids(node("c", key="reader", secret="wrong-secret"))
    assert "wrong-secret" not in str(caught.value)


def test_restores_leak_no_descriptors_or_threads(bucket, node):
    publish(node("a"), contents())

    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    before = held()
    for index in range(4):
        with closing(next(node(f"n{index}").candidates(KEY))) as snapshot:
            snapshot.prefetch()
            os.close(next(snapshot.fetch(snapshot.manifest.blobs))[1])  # and gives up
    del snapshot
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 30)


def test_any_fsspec_file_system_will_do(node, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_TRUST_STORE", "1")
    monkeypatch.setenv("RAY_CKPT_STORE", f"memory://{uuid.uuid4().hex}/snapshots")
    manifest = publish(node("a"), blobs := contents(MIB + 1))
    assert restore(node("b")) == ("store", blobs)
    catalog = node("b").catalog
    catalog.remove(f"{KEY}/{manifest.id}")
    assert catalog.all_keys() == []


class _Ranged(http.server.SimpleHTTPRequestHandler):
    seconds_per_mib = 0

    def do_GET(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted or not os.path.isfile(path := self.translate_path(self.path)):
            return super().do_GET()
        with open(path, "rb") as file:
            data = file.read()[int(wanted[1]) : int(wanted[2]) + 1]
        time.sleep(self.seconds_per_mib * len(data) / MIB)
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("slow", [False, True])
def test_a_copy_of_a_store_on_a_web_server_restores(node, tmp_path, monkeypatch, slow):
    publish(node("a"), blobs := contents(8 * MIB if slow else 3000))
    monkeypatch.setenv("RAY_CKPT_TRUST_STORE", "1")
    if slow:  # a whole blob takes longer than a store may be silent
        monkeypatch.setattr(_Ranged, "seconds_per_mib", 0.6)
        monkeypatch.setenv("RAY_CKPT_STORE_TIMEOUT", "4")
    shutil.copytree(tmp_path / "store", tmp_path / "www/snapshots")
    handler = functools.partial(_Ranged, directory=tmp_path / "www")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            repository = Repository(f"http://127.0.0.1:{server.server_port}/snapshots")
            assert restore(repository) == ("store", blobs)
            assert ids(repository, "absent") == []
            with pytest.raises(StoreError, match="read-only"):
                repository.draft(KEY, 1)
        finally:
            server.shutdown()


def test_a_missing_package_names_its_install_command(monkeypatch):
    import fsspec

    def missing(*args, **kwargs):
        raise ImportError("gcsfs")

    monkeypatch.setattr(fsspec.core, "url_to_fs", missing)
    monkeypatch.setenv("RAY_CKPT_TRUST_STORE", "1")
    with pytest.raises(StoreError, match=r"pip install 'ray-ckpt\[gcs\]'"):
        ids(Repository("gs://bucket/snapshots"))

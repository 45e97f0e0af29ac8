"""depends_on follows paths by content, and URLs by what their server says of them."""

import http.server
import json
import os
import threading

import pytest

from ray_ckpt.errors import ConfigError, StoreError
from ray_ckpt.inputs.key import dependencies
from ray_ckpt.inputs.key.dependencies import fingerprint


def test_a_folder_counts_by_names_and_content(tmp_path):
    folder = tmp_path / "model"
    (folder / "deep").mkdir(parents=True)
    (folder / "deep/loop").symlink_to(folder)
    weights = folder / "deep/weights"
    weights.write_text("one")

    def state():
        return fingerprint([str(folder)], {})[f"depends_on {folder}"]

    seen = [state()]
    os.utime(weights, (1, 1))
    assert state() == seen[0]
    assert [*fingerprint([f"file://{folder}"], {}).values()] == seen
    for change in (
        lambda: weights.write_text("two"),
        lambda: weights.rename(folder / "weights"),
        (folder / "weights").unlink,
    ):
        change()
        assert state() not in seen
        seen.append(state())


def test_mistakes_are_named(tmp_path):
    with pytest.raises(StoreError, match="typo, which does not exist"):
        fingerprint([f"{tmp_path}/typo"], {})
    with pytest.raises(ConfigError, match="s4://bucket"):
        fingerprint(["s4://bucket/key"], {})


@pytest.mark.slow
def test_a_prefix_on_s3_counts_by_the_etags_below_it(bucket):
    def state():
        return fingerprint([f"{bucket.url}/model"], bucket.options, bucket.url)

    bucket.write("model/deep/weights", b"one")
    first = state()
    bucket.write("model/deep/weights", b"one")
    bucket.write("model-2/weights", b"other")
    assert state() == first
    bucket.write("model/deep/weights", b"two")
    assert state() != first
    bucket.delete("model/deep/weights")
    with pytest.raises(StoreError, match="FileNotFoundError"):
        fingerprint([f"{bucket.url}/model/deep/weights"], bucket.options, bucket.url)


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.server.may_answer.wait()
            self.send_response(200)
            for name, value in {"Content-Length": "3", **self.server.facts}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            """As much of the Hugging Face Hub as a listing needs."""
            listing = [{"type": "file", "path": "weights", "size": 3, "oid": self.server.revision}]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(
                json.dumps(listing if "/tree/" in self.path else {"id": "a/b"}).encode()
            )

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/weights"
        server.facts, server.may_answer = {}, threading.Event()
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def test_a_url_counts_by_etag_and_its_signature_stays_secret(server):
    server.facts = {"ETag": '"one"'}
    first = fingerprint([f"{server.url}?signature=hush"], {"endpoint_url": "for the store"})
    assert list(first) == [f"depends_on {server.url}"]
    assert fingerprint([f"{server.url}?signature=rotated"], {}) == first
    server.facts = {"ETag": '"two"'}
    assert fingerprint([server.url], {}) != first


def test_a_model_on_the_hub_counts_by_the_revisions_of_its_files(server, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    states = []
    for server.revision in ("abc", "abc", "def"):
        states.append(fingerprint(["hf://org/model@main"], {}))
    assert states[0] == states[1] != states[2]


def test_a_url_that_says_nothing_of_its_content_is_refused(server):
    with pytest.raises(StoreError, match="no ETag"):
        fingerprint([server.url], {})


def test_a_silent_server_does_not_hold_up_the_start(server, monkeypatch):
    monkeypatch.setattr(dependencies, "_TIMEOUT_SECONDS", 0.2)
    server.may_answer.clear()
    with pytest.raises(StoreError, match="TimeoutError"):
        fingerprint([server.url], {})

"""What the clouds' stores do that a plain S3 server does not, through stand-ins."""

import os
from contextlib import closing
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ray_ckpt.errors import StoreError
from ray_ckpt.store.location import Location
from ray_ckpt.store.remote import s3_presigned
from ray_ckpt.store.remote.fsspec_files import RemoteFiles
from ray_ckpt.store.remote.s3_files import S3Files
from tests.support.aws import DIRECTORY_BUCKET, REGION, Aws
from tests.support.s3 import WRITER
from tests.support.snapshots import MIB, contents, publish, restore

pytestmark = pytest.mark.slow


@pytest.fixture
def aws(bucket, monkeypatch):
    with closing(Aws(bucket.server)) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", front.endpoint)
        monkeypatch.setenv("AWS_REGION", REGION)
        monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
        yield front


def s3_files(stall=20, **options):
    return S3Files(Location.parse(os.environ["RAY_CKPT_STORE"]), options, stall)


def download(files, name, size):
    return b"".join(map(bytes, files.pieces(name, 0, size)))


def slow_path_lines(caplog):
    return [message for message in caplog.messages if "slower way" in message]


@pytest.mark.parametrize("region", [REGION, "us-west-2", ""], ids=["its own", "another", "none"])
def test_urls_are_presigned_for_the_region_of_the_bucket(aws, node, monkeypatch, caplog, region):
    monkeypatch.setenv("AWS_REGION", region)
    manifest = publish(node("a"), blobs := contents())
    aws.served.clear()
    assert restore(node("b")) == ("store", blobs)
    assert any("X-Amz-Signature" in line for line in aws.served)
    assert slow_path_lines(caplog) == []
    assert bool(aws.refused) == (region != REGION)

    node("b").mark_used(manifest, 30)
    aws.served.clear()
    assert restore(node("b"))[1] == blobs
    assert [line.split()[0] for line in aws.served] == ["HEAD"]


def test_a_newer_region_is_reached_at_its_own_endpoint(monkeypatch):
    """Signing sends nothing."""
    monkeypatch.setenv("RAY_CKPT_STORE", "s3://bucket/snapshots")
    fs = s3_files(**WRITER).fs
    host = urlsplit(fs.url("bucket/file")).hostname
    url = s3_presigned._in_region(fs, "af-south-1", host).url("bucket/file")
    assert urlsplit(url).hostname == "bucket.s3.af-south-1.amazonaws.com"
    assert "%2Faf-south-1%2F" in url


@pytest.mark.parametrize("cause", ["403", "verify", "NO_PROXY"])
def test_the_slow_download_is_logged_once_with_its_cause(bucket, monkeypatch, caplog, cause):
    bucket.write("file", data := os.urandom(1000))
    bucket.relay.on_request = lambda _, path: 403 if "X-Amz-Signature" in path else None
    files = s3_files(client_kwargs={"verify": True} if cause == "verify" else {})
    if cause == "NO_PROXY":
        files.names("")  # connects, so that only our own reader sees the variable
        monkeypatch.setenv("http_proxy", bucket.relay.endpoint)
    assert download(files, "file", 1000) == download(files, "file", 1000) == data
    (line,) = slow_path_lines(caplog)
    assert cause in line


def test_a_directory_bucket(aws, bucket, node, monkeypatch, caplog):
    monkeypatch.setenv("RAY_CKPT_STORE", bucket.url.replace("tests", DIRECTORY_BUCKET, 1))
    publish(node("a"), blobs := {"pages-0": os.urandom(9 * MIB)})
    assert restore(node("b")) == ("store", blobs)
    key = f"{bucket.root.partition('/')[2]}/folder/unfinished"
    bucket.fs.call_s3("create_multipart_upload", Bucket="tests", Key=key)
    s3_files().delete_folder("folder")
    assert bucket.open_uploads() == aws.refused == slow_path_lines(caplog) == []


def test_a_restore_waits_out_throttling(aws, node):
    publish(node("a"), blobs := contents())
    aws.throttle(2.5, "GET")
    assert restore(node("b")) == ("store", blobs)
    assert aws.refused


def test_transfers_wait_out_throttling_without_starting_over(aws):
    files, data = s3_files(), os.urandom(9 * MIB)
    aws.throttle(0.5, "partNumber=2")
    files.write("file", len(data), [data[: 8 * MIB], data[8 * MIB :]])
    assert sum("partNumber=1" in line for line in aws.served) == 1
    aws.throttle(0.5, "X-Amz-Signature")
    assert download(files, "file", len(data)) == data
    assert {line.split()[0] for _, line in aws.refused} == {"PUT", "GET"}


def test_throttling_that_lasts_is_named(aws):
    files = s3_files(stall=2)
    files.names("")
    aws.throttle(60, "")
    with pytest.raises(StoreError, match=r"stays overloaded.*RAY_CKPT_STORE_TIMEOUT"):
        files.names("")


def test_a_refusal_by_google_names_the_permission(monkeypatch):
    class Forbidden(MemoryFileSystem):
        def ls(self, path, **_):  # as gcsfs.retry.validate_response reports a 403
            raise OSError(f"Forbidden: b/{path}/o\nCaller lacks storage.objects.list access.")

    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda *_, **__: (Forbidden(), "bucket"))
    with pytest.raises(StoreError, match=r"refused access.*lacks storage\.objects\.list") as caught:
        RemoteFiles(Location.parse("gs://bucket"), {}, 20).names("")
    assert "that it is up" not in str(caught.value)

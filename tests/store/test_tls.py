"""S3 over HTTPS, as every real one is reached."""

import asyncio
import datetime
import ipaddress
import os
import ssl
import threading
from contextlib import closing, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ray_ckpt.errors import StoreError
from tests.support.snapshots import MIB, ids, publish, restore

pytestmark = pytest.mark.slow


def write_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=tests"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path.write_bytes(certificate.public_bytes(pem) + secret)


@pytest.fixture
def certificate(bucket, tmp_path, monkeypatch):
    """Puts TLS in front of the bucket."""
    write_certificate(path := tmp_path / "server.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    port, loop = int(bucket.relay.endpoint.rpartition(":")[2]), asyncio.new_event_loop()
    stop = asyncio.Event()

    async def pump(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(MIB):
                writer.write(data)
                await writer.drain()

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, requests), pump(answers, writer))

    def serve():
        with asyncio.Runner(loop_factory=lambda: loop) as runner, closing(server):
            runner.run(stop.wait())

    server = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0, ssl=context))
    monkeypatch.setenv(
        "AWS_ENDPOINT_URL", f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    )
    (thread := threading.Thread(target=serve)).start()
    yield str(path)
    loop.call_soon_threadsafe(stop.set)
    thread.join()


def test_workers_use_https_too(certificate, node, monkeypatch, worker_results):
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
    publish(node("a"), blobs := {"pages-0": os.urandom(2 * MIB)})
    assert restore(node("b")) == ("store", blobs)
    assert worker_results == [True]


def test_https_works_and_its_certificate_is_checked(certificate, bucket, node, monkeypatch):
    monkeypatch.setenv("AWS_CA_BUNDLE", certificate)
    manifest = publish(node("a"), blobs := {"pages-0": os.urandom(12 * MIB)})
    assert restore(node("b")) == ("store", blobs)
    assert bucket.relay.count("GET", ".blob?X-Amz-") == bucket.relay.count("GET", ".blob") == 2

    node("b").mark_used(manifest, 30)
    bucket.relay.requests.clear()
    assert restore(node("b"))[1] == blobs
    assert [method for method, _ in bucket.relay.requests] == ["HEAD"]

    monkeypatch.setenv("AWS_CA_BUNDLE", f"{certificate}.absent")
    with pytest.raises(StoreError, match=r"absent \(No such file.*AWS_CA_BUNDLE"):
        ids(node("c"))

    monkeypatch.delenv("AWS_CA_BUNDLE")
    assert restore(node("b"))[1] == blobs
    assert len(bucket.relay.requests) == 1, "the saved request goes to no unknown server"
    with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
        ids(node("c"))

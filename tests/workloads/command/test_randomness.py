"""Copies of a command do not repeat each other's keys, tokens or identifiers."""

import os
import shutil
import socket
import ssl
import subprocess

import pytest

from tests.workloads.command.launches import HERE, Launch

BESIDE = ["--listen=127.0.0.1:0", "--mode=require"]


def check_that_copies_differ(words, ask=Launch.line, **popen):
    """Each server's first word was drawn before the snapshot, and the others after it."""
    with Launch(*words, **popen) as first:
        assert first.origin == "captured"
        born, *drawn = ask(first)
    with Launch(*BESIDE, *words, **popen) as second:
        born_again, *drawn_again = ask(second)
    assert born == born_again
    assert drawn
    assert [one for one, other in zip(drawn, drawn_again, strict=True) if one == other] == []
    return born


def compile_secrets(*flags):
    subprocess.run(["cc", "-O1", "-o", "tokens", HERE / "secrets.c", *flags], check=True)
    return os.path.abspath("tokens")


def ask_through_tls(launch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.set_ciphers("AECDH-AES128-SHA:@SECLEVEL=0")
    with context.wrap_socket(socket.create_connection(("127.0.0.1", launch.port), 30)) as tls:
        return tls.recv(256).split()


def test_openssl_gnutls_and_libuuid_in_a_server_that_ends_tls(port):
    program = compile_secrets("-DOPENSSL", "-lssl", "-lcrypto", "-lgnutls", "-luuid")
    check_that_copies_differ(["--port", port, "--", program, port], ask_through_tls)


def test_node_behind_a_script_that_sets_its_options(port):
    script = 'export NODE_OPTIONS=--no-warnings; exec node "$@"'
    command = ["sh", "-c", script, "sh", shutil.copy(HERE / "secrets.mjs", "."), port]
    assert check_that_copies_differ(["--port", port, "--", *command]).endswith(":--no-warnings")


@pytest.mark.parametrize("flag", ["-DOWN_SEED=32", "-DOWN_SEED=8", "-DSRAND"])
def test_a_program_with_a_generator_of_its_own_serves_cold(port, flag):
    with Launch("--port", port, "--", compile_secrets(flag), port) as launch:
        assert launch.origin == "cold"
        assert len(launch.line()) == 3
        assert "tokens took entropy" in launch.log
        assert "name 'random:tokens' in the --ignore option." in launch.log


def test_such_a_program_is_restored_once_it_is_allowed_by_name(port):
    words = ["--port", port, "--ignore=random:tokens", "--", compile_secrets("-DOWN_SEED=32"), port]
    with Launch(*words) as first, Launch(*BESIDE, *words) as copy:
        assert copy.line()[0] == first.line()[0]


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("go"), reason="needs Go")
def test_go(port):
    build = ["go", "build", "-o", "tokens", shutil.copy(HERE / "secrets.go", ".")]
    subprocess.run(build, check=True, env=os.environ | {"CGO_ENABLED": "0"})
    check_that_copies_differ(["--port", port, "--", os.path.abspath("tokens"), port])


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_java_unless_it_has_a_generator_that_seeds_itself_once(port):
    subprocess.run(["javac", "-d", ".", HERE / "Secrets.java"], check=True)
    words = ["--port", port, "--", "java", "Secrets", port]
    check_that_copies_differ(words)
    for algorithm in ("DRBG", "SHA1PRNG"):
        with Launch(*words, algorithm) as launch:
            assert launch.origin == "cold"
            assert "'random:libjava'" in launch.log

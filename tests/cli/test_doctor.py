import json
import os
import subprocess
import sys

import pytest

import ray_ckpt
from ray_ckpt.store.repository import Repository
from tests.support.container import inside
from tests.support.s3 import bucket, s3_server  # noqa: F401
from tests.support.scripted import Script
from tests.support.snapshots import SECRET


def doctor(*flags, prefix=(), **env):
    command = [*prefix, sys.executable, "-m", "ray_ckpt.cli", "doctor", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    return done.returncode, {found["check"]: found for found in json.loads(done.stdout)}


def test_a_healthy_node_restores_a_real_snapshot(tmp_path):
    status, found = doctor()
    assert status == 0, found
    for check in ("kernel", "CRIU", "privileges", "cache", "store", "snapshot"):
        assert found[check]["state"] == "ok"
    assert f"into {tmp_path}/store," in found["snapshot"]["detail"]
    assert "new or empty" in found["store"]["detail"]
    assert f"ray-ckpt {ray_ckpt.__version__}, Python 3." in found["versions"]["detail"]
    assert not list(Repository(str(tmp_path / "store")).manifests())


def test_a_criu_that_only_claims_to_work_is_found_out(tmp_path):
    criu = tmp_path / "criu"
    criu.write_text('#!/bin/sh\necho "Version: 4.2"\n[ "$1" != dump ]\n')
    criu.chmod(0o755)
    status, found = doctor(RAY_CKPT_CRIU=str(criu))
    assert (status, found["CRIU"]["state"], found["snapshot"]["state"]) == (1, "ok", "failed")
    assert "could not dump" in found["snapshot"]["detail"]


def test_each_missing_requirement_comes_with_its_fix(tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache").chmod(0o777)
    prefix = inside("--work", tmp_path, "--capabilities", "SYS_ADMIN,DAC_OVERRIDE")
    status, found = doctor(prefix=prefix, RAY_CKPT_CRIU="/no/criu")
    assert status == 1
    assert "Install CRIU 4.2" in found["CRIU"]["detail"]
    assert "SYS_PTRACE" in found["privileges"]["detail"]
    assert "mode 700" in found["cache"]["detail"]
    assert found["snapshot"]["state"] == "skipped"


def test_a_store_with_no_room_for_a_snapshot_fails(tmp_path):
    (tmp_path / "store").mkdir()
    mount = 'mount -t tmpfs -o size=1m,mode=700 none "$RAY_CKPT_STORE" && exec "$@"'
    status, found = doctor(prefix=["unshare", "--mount", "sh", "-c", mount, "sh"])
    assert (status, found["snapshot"]["state"]) == (1, "failed")
    assert str(tmp_path / "store") in found["snapshot"]["detail"]


def test_an_empty_store_fails_where_nothing_may_be_captured():
    status, found = doctor(RAY_CKPT_MODE="require", RAY_CKPT_CRIU="/no/criu")
    assert (status, found["store"]["state"]) == (1, "failed")
    assert "new or empty" in found["store"]["detail"]


def test_a_sealed_store_fails_on_a_node_without_the_key(monkeypatch):
    monkeypatch.setenv("RAY_CKPT_KEY", SECRET)
    Script("").capture()
    status, found = doctor(RAY_CKPT_KEY="", RAY_CKPT_CRIU="/no/criu")
    assert (status, found["store"]["state"]) == (1, "failed")
    assert "no RAY_CKPT_KEY" in found["store"]["detail"]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("refused", [None, "PUT", "GET"])
def test_it_uploads_to_the_store_and_downloads_from_it(bucket, refused):  # noqa: F811
    def refuse(method, path):
        is_listing = "list-type" in path or "uploads" in path
        is_data = not is_listing and any("manifest" in one for _, one in bucket.relay.requests)
        return 403 if method == refused and is_data else None

    bucket.relay.on_request = refuse
    status, found = doctor()
    assert (status, found["snapshot"]["state"]) == ((1, "failed") if refused else (0, "ok"))
    assert ("refused access" if refused else bucket.url) in found["snapshot"]["detail"]
    assert refused or bucket.relay.count("GET", "X-Amz-Signature")

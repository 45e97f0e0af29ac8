import json
import os
import subprocess
import sys

from tests.support.container import inside


def doctor(*flags, prefix=(), **env):
    command = [*prefix, sys.executable, "-m", "ray_ckpt.cli", "doctor", "--json", *flags]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    return done.returncode, {found["check"]: found for found in json.loads(done.stdout)}


def test_a_healthy_node_restores_a_real_snapshot(tmp_path):
    status, found = doctor()
    assert status == 0, found
    for check in ("kernel", "CRIU", "privileges", "cache", "store", "snapshot"):
        assert found[check]["state"] == "ok"
    assert not list(tmp_path.rglob("manifest*"))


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

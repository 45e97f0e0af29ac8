import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.container import UID, inside

OWNER = Path(__file__).with_name("owner.py")
MANUAL = Path(__file__).parents[2] / "docs/containers.md"


def documented_capabilities():
    return re.findall(r"^\| `([A-Z_]+)` \|", MANUAL.read_text(), re.MULTILINE)


def run_owner(work, *flags, network="host"):
    command = [*inside("--work", work, *flags), sys.executable, str(OWNER), network]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return *json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.mark.parametrize("network", ["host", "private"])
def test_a_locked_down_container_restores_through_sudo(network, tmp_path):
    capabilities = ",".join(documented_capabilities())
    flags = "--user", "--sudo", "--read-only", "--capabilities", capabilities
    first, second, _ = run_owner(tmp_path, *flags, network=network)
    assert (first["origin"], second["origin"]) == ("captured", "restored"), first["reason"]
    assert second["token"] == first["token"]
    assert (second["uids"], second["groups"]) == ([UID] * 3, [])
    assert second["CapEff"] == second["CapPrm"] == second["CapAmb"] == 0
    stored = [path for name in ("store", "cache") for path in (tmp_path / name).rglob("*")]
    assert {(path.stat().st_uid, path.stat().st_mode & 0o077) for path in stored} == {(UID, 0)}


@pytest.mark.parametrize("flags", [["--user"], ["--capabilities", "CHOWN,DAC_OVERRIDE"]])
def test_without_privileges_it_serves_and_says_why(flags, tmp_path):
    first, second, log = run_owner(tmp_path, *flags)
    assert first["origin"] == second["origin"] == "cold"
    assert first["token"] != second["token"]
    assert "passwordless sudo" in first["reason"]
    assert "started cold" in log

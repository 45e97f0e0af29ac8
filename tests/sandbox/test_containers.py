import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from ray_ckpt.criu import portable
from tests.support.container import UID, inside
from tests.support.manual import opening_example, text_of
from tests.support.scripted import Script

OWNER = Path(__file__).with_name("owner.py")


def documented_capabilities():
    """The four that the page's example adds, and those that it says a container has by default."""
    listed = re.findall(r"^\| `([A-Z_]+)` \|", text_of("docs/containers.md"), re.MULTILINE)
    context = yaml.safe_load(opening_example("docs/containers.md"))["securityContext"]
    assert context["capabilities"]["add"] == listed[:4]
    return listed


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


def test_the_masks_and_read_only_parts_of_proc_stay(tmp_path):
    """A tmpfs over /proc/driver stands for the one that NVIDIA's toolkit puts below it."""
    probe = (
        "open('/proc/driver/nvidia/params').read(), os.path.getsize('/proc/keys'), "
        "os.stat('/proc/keys').st_rdev, bool(os.statvfs('/proc/irq').f_flag & os.ST_RDONLY)"
    )
    code = f"""
import os
from ray_ckpt.sandbox.supervisor import linux
from tests.support.scripted import Script
linux.mount("tmpfs", "/proc/driver", "tmpfs")
os.mkdir("/proc/driver/nvidia")
with open("/proc/driver/nvidia/params", "w") as params:
    params.write("ModifyDeviceFiles: 0")
script = Script("")
assert script.capture({probe!r}) == script.restore({probe!r}) == ({probe})
"""
    command = [*inside("--work", tmp_path, "--read-only"), sys.executable, "-c", code]
    subprocess.run(command, check=True, timeout=200)


def test_the_selinux_labels_of_the_capturing_pod_are_not_restored(monkeypatch):
    """This kernel has no SELinux, so the labels are written into the images as CRIU would."""
    label = [b"system_u:system_r:container_t:s0:c1,c2"]

    def labelled(folder):
        data = Path(folder, "inventory.img").read_bytes() + b"\x30\x01"  # lsmtype: SELINUX
        size = (len(data) - 8).to_bytes(4, "little")
        Path(folder, "inventory.img").write_bytes(data[:4] + size + data[8:])
        portable.edit(folder, "core-*.img", [5, 10], lambda it: it.update({15: label, 16: label}))
        portable.edit(folder, "fdinfo-*.img", [], lambda it: it.update({5: label}))

    drop = portable.drop_selinux_labels
    monkeypatch.setattr(portable, "drop_selinux_labels", labelled)
    with Script("untreated = True").start() as engine:
        assert "lsm profile" in engine.info.reason
    monkeypatch.setattr(portable, "drop_selinux_labels", lambda it: (labelled(it), drop(it)))
    script = Script("")
    script.capture()
    script.restore()
    files = [path for path in Path(os.environ["RAY_CKPT_STORE"]).rglob("*") if path.is_file()]
    assert not any(label[0] in path.read_bytes() for path in files)

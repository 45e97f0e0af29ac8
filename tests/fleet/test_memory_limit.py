"""Under a real cgroup limit, a snapshot never brings the out-of-memory killer."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from tests.fleet.replica import launch, outcome
from tests.store.conftest import cached_blobs, small_mount
from tests.support.snapshots import MIB, SECRET
from tests.support.waiting import eventually

__all__ = ["small_mount"]
BALLAST = 200 * MIB


class Cgroup:
    """A child of the tests' own memory cgroup, so that it can only tighten their limits."""

    def __init__(self):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = dict(line.split(":", 2)[1:] for line in lines)
        self.is_v1 = "memory" in own
        parent = (
            f"/sys/fs/cgroup/memory{own['memory']}" if self.is_v1 else f"/sys/fs/cgroup{own['']}"
        )
        self.path = Path(parent, f"ray-ckpt-test-{uuid.uuid4().hex}")
        self.limit = self.path / ("memory.limit_in_bytes" if self.is_v1 else "memory.max")

    def run(self, limit, **settings):
        self.limit.write_text(str(limit))
        enter = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.path / "cgroup.procs"]
        result = outcome(launch("Token", os.environ | settings, enter, ballast=BALLAST))
        events = self.path / ("memory.oom_control" if self.is_v1 else "memory.events")
        assert "oom_kill 0" in events.read_text().splitlines()
        return result


@pytest.fixture
def cgroup():
    group = Cgroup()
    with suppress(OSError):
        group.path.mkdir()
    try:
        if not group.limit.exists():
            pytest.skip("needs a memory cgroup that may have children")
        yield group
        eventually(lambda: not (group.path / "cgroup.procs").read_text())
    finally:
        with suppress(OSError):
            group.path.rmdir()


@pytest.mark.long
def test_a_tight_limit_skips_the_capture_and_moves_the_cache_to_disk(cgroup, small_mount, tmp_path):
    ram, tight = small_mount("ram", "4g"), BALLAST + 170 * MIB
    settings = {"RAY_CKPT_KEY": SECRET, "RAY_CKPT_RAM_CACHE_DIR": str(ram)}
    cold = cgroup.run(tight, **settings)
    assert cold["origin"] == "cold"
    assert "Raise the memory limit" in cold["reason"]

    first = cgroup.run(4 * tight, RAY_CKPT_KEY=SECRET)
    assert first["origin"] == "captured", first["reason"]

    settings |= {"RAY_CKPT_CACHE_DIR": str(tmp_path / "new"), "RAY_CKPT_MODE": "require"}
    second = cgroup.run(tight, **settings)
    assert (second["token"], second["digest"]) == (first["token"], first["digest"])
    assert cached_blobs(tmp_path / "new") and not cached_blobs(ram)

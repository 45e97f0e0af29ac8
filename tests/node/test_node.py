"""What a node knows about its own room, and what it remembers."""

import time

import pytest

from ray_ckpt import settings
from ray_ckpt.node import notes
from ray_ckpt.node.memory import ram_headroom

GIB = 1 << 30


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.fixture
def host(tmp_path):
    write(tmp_path, {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {100 * GIB >> 10} kB"})
    return tmp_path


def test_the_tightest_cgroup_v2_above_us_counts_and_page_cache_does_not(host):
    write(
        host,
        {
            "proc/self/cgroup": "0::/pod/container",
            "proc/self/mountinfo": f"1 0 0:1 / {host}/c\\040g rw shared:1 - cgroup2 cgroup2 rw",
            "c g/pod/container/memory.max": "max",
            "c g/pod/container/memory.current": GIB,
            "c g/pod/memory.max": 8 * GIB,
            "c g/pod/memory.current": 7 * GIB,
            "c g/pod/memory.stat": f"shmem {3 * GIB}\ninactive_file {GIB}\nactive_file {GIB}",
        },
    )
    assert ram_headroom(f"{host}/proc") == 3 * GIB


def test_a_cgroup_v1_mounted_at_the_container(host):
    write(
        host,
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc",
            "proc/self/mountinfo": f"1 0 0:1 /docker/abc {host}/cg rw - cgroup cgroup rw,memory",
            "cg/memory.limit_in_bytes": 4 * GIB,
            "cg/memory.usage_in_bytes": 5 * GIB,
        },
    )
    assert ram_headroom(f"{host}/proc") == 0


def test_without_cgroups_the_host_counts(host):
    assert ram_headroom(f"{host}/proc") == 100 * GIB
    assert ram_headroom(f"{host}/masked") > 0


def test_a_node_remembers_for_a_while(monkeypatch, tmp_path):
    notes.remember("a/../topic", "because \udcff", 60)
    assert notes.recall("a/../topic") == "because \udcff"
    assert notes.recall("another") is None
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert notes.recall("a/../topic") is None
    notes.remember("another", "reason", 60)
    assert len(list((tmp_path / "cache/notes").iterdir())) == 1
    notes.forget("another")
    assert notes.recall("another") is None


@pytest.mark.parametrize("content", [b"", b"\xff", b"N", b"\x83\xa6reason"])
def test_an_unreadable_note_is_no_note(content, tmp_path):
    notes.remember("topic", "reason", 60)
    (path,) = (tmp_path / "cache/notes").iterdir()
    path.write_bytes(content)
    assert notes.recall("topic") is None


def test_a_node_that_cannot_remember_goes_on(monkeypatch):
    monkeypatch.setenv("RAY_CKPT_CACHE_DIR", "/dev/null/cache")
    notes.remember("topic", "reason", 60)
    assert notes.recall("topic") is None


def test_a_chosen_cache_folder_turns_the_default_ram_folder_off(monkeypatch):
    assert settings.ram_cache_dir() is None
    monkeypatch.delenv("RAY_CKPT_CACHE_DIR")
    assert settings.ram_cache_dir().startswith("/dev/shm/ray-ckpt-")


@pytest.mark.parametrize(
    ("text", "size"), [("0", 0), ("5 kB", 5000), ("1.5Gi", 3 << 29), ("2MiB", 2 << 20), ("7b", 7)]
)
def test_sizes(text, size):
    assert settings.parse_size("size", text) == size

import ast
import fcntl
import mmap
import os
import re
import resource
import select
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from ray_ckpt.node import libc

PROJECT = Path(__file__).parents[2]
# The names that conda-forge's Python 3.12.3 lacks, of those that this project could have use for.
MISSING_FROM_SOME_BUILDS = re.compile(
    r"os\.(pidfd_open|memfd_create|copy_file_range|O_PATH|O_TMPFILE|P_PIDFD|SEEK_DATA|SEEK_HOLE)"
    r"|os\.(MFD|RWF)_\w+|signal\.pidfd_send_signal|resource\.prlimit|time\.CLOCK_BOOTTIME"
    r"|fcntl\.F_(OFD_\w+|\w*SEAL\w*|.ETPIPE_SZ)|mmap\.MADV_(FREE|HUGEPAGE|NOHUGEPAGE)"
    r"|socket\.(TCP_USER_TIMEOUT|TCP_NOTSENT_LOWAT|IP_BIND_ADDRESS_NO_PORT)"
)


@pytest.fixture
def child():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


def test_the_source_uses_no_name_that_some_builds_of_python_lack():
    uses = [
        f"{path.relative_to(PROJECT)}:{node.lineno} uses {node.attr}. Take it from node/libc.py."
        for package in ("ray_ckpt", "sglang_ext", "vllm_ext")
        for path in (PROJECT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and MISSING_FROM_SOME_BUILDS.fullmatch(f"{node.value.id}.{node.attr}")
    ]
    assert uses == []


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (os, "O_PATH"),
        (os, "O_TMPFILE"),
        (fcntl, "F_OFD_GETLK"),
        (fcntl, "F_OFD_SETLK"),
        (mmap, "MADV_HUGEPAGE"),
        (socket, "TCP_USER_TIMEOUT"),
    ],
)
def test_a_constant_equals_that_of_the_standard_library(module, name):
    if not hasattr(module, name):
        pytest.skip("this Python lacks the constant")
    assert getattr(libc, name) == getattr(module, name)


def test_a_process_is_signalled_and_awaited_through_its_descriptor(child):
    with open(libc.pidfd_open(child.pid), "rb") as process:
        assert not os.get_inheritable(process.fileno())
        libc.pidfd_send_signal(process.fileno(), signal.SIGTERM)
        assert select.select([process], [], [], 60)[0] == [process]
        assert child.wait() == -signal.SIGTERM
        with pytest.raises(ProcessLookupError, match="pidfd_send_signal"):
            libc.pidfd_send_signal(process.fileno(), signal.SIGTERM)


def test_a_file_in_ram_has_its_name_and_is_not_inherited():
    with open(libc.memfd_create("größe"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:größe (deleted)"
        assert not os.get_inheritable(file.fileno())


def test_a_limit_of_another_process_is_set(child):
    libc.set_limit(child.pid, resource.RLIMIT_FSIZE, 1 << 40, -1)
    limits = Path(f"/proc/{child.pid}/limits").read_text()
    assert re.search(rf"Max file size +{1 << 40} +unlimited", limits)

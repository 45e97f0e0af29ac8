"""A program under `ray-ckpt run`, whose keeper moves its memory through the transfer engine."""

import ast
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu import suspend_often
from ray_ckpt.gpu.any_program import Program
from ray_ckpt.gpu.sleep_plan import ASLEEP, STANDBY
from tests.gpu.programs import MIB
from tests.gpu.test_suspend import RAY_CKPT, cli
from tests.support.cuda import compile_library
from tests.support.waiting import eventually

EVALUATES = """
import ctypes as C, os, sys
from tests.gpu.programs import MIB, U64, Buffers
from tests.support.cuda.ranks import IpcHandle
buffers = Buffers(eval(sys.argv[1]))
cuda = buffers.cuda
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
"""


@contextmanager
def running(sizes, *flags):
    """Yields a program's PID, and a function that evaluates an expression in it."""
    command = [*RAY_CKPT, "run", *flags, "--", sys.executable, "-c", EVALUATES, repr(sizes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:

        def evaluate(expression):
            print(expression, file=it.stdin, flush=True)
            return ast.literal_eval(it.stdout.readline())

        try:
            yield int(it.stdout.readline()), evaluate
        finally:
            it.kill()


def keeper_of(evaluate):
    path = evaluate("os.environ['RAY_CKPT_KEEPER_DIR']") + "/keeper"
    (pid,) = {it.pid for it in psutil.net_connections("unix") if it.laddr == path}
    return psutil.Process(pid)


def test_it_passes_arguments_and_status_through():
    script = "import sys; print(sys.argv[1:]); sys.exit(7)"
    assert "['--help', 'a b']" in cli(
        "run", sys.executable, "-c", script, "--help", "a b", status=7
    )
    assert "Cannot run 'no such program'" in cli("run", "--", "no such program", status=127)


def test_it_sleeps_at_both_depths_and_leaves_nothing_when_it_is_killed(gpu):
    with running([96 * MIB, 4096]) as (pid, evaluate):
        folder, keeper = evaluate("os.environ['RAY_CKPT_KEEPER_DIR']"), keeper_of(evaluate)
        program = Program(pid)
        for plans in ([STANDBY], [ASLEEP], [STANDBY, ASLEEP]):
            digest = evaluate("buffers.scribble() or buffers.digest()")
            assert sum(program.sleep(plan, 30) for plan in plans) >= 96 * MIB
            assert program.sleep(plans[0], 30) is None
            assert program.wake() and not program.wake()
            assert evaluate("buffers.digest()") == digest
        program.sleep(ASLEEP, 30)
        ours = [keeper, *keeper.children()]
    eventually(lambda: not os.path.exists(folder))
    eventually(lambda: not any(it.is_running() and it.status() != "zombie" for it in ours))
    gpu.wait_until_idle()


def test_without_its_keeper_it_is_not_given_to_the_driver_which_would_lose_it(simulated):
    with running([4 * MIB]) as (pid, evaluate):
        digest, program = evaluate("buffers.digest()"), Program(pid)
        program.sleep(STANDBY, 30)
        program.wake()
        (keeper := keeper_of(evaluate)).kill()
        eventually(lambda: not keeper.is_running() or keeper.status() == "zombie")
        assert "must be started again" in cli("suspend", pid, status=1)
        assert evaluate("buffers.digest()") == digest
        assert simulated.driver_checkpoints == 0


@pytest.mark.parametrize("has_slept", [False, True])
def test_cuda_ipc_works_and_the_shared_memory_stays(gpu, has_slept):
    with running([4 * MIB] * 2) as (pid, exporter), running([4096]) as (_, importer):
        program, address = Program(pid), exporter("buffers.buffers[0][1]")
        content = exporter(f"cuda.read({address}, 8)")
        if has_slept:
            program.sleep(ASLEEP, 30)
            program.wake()
        export = f"cuda.cudaIpcGetMemHandle(C.byref(h := IpcHandle()), U64({address})), bytes(h)"
        status, handle = exporter(export)
        opened = f"C.byref(peer := U64()), IpcHandle.from_buffer_copy({handle}), 1"
        assert (status, importer(f"cuda.cudaIpcOpenMemHandle({opened})")) == (0, 0)
        assert importer("cuda.read(peer.value, 8)") == content
        assert "memory that it shares stay" in cli("suspend", pid)
        importer("cuda.write(peer.value, b'meanwhile'), cuda.driver.cuCtxSynchronize()")
        program.wake()
        assert exporter(f"cuda.read({address}, 9)") == b"meanwhile"
        assert importer("cuda.cudaIpcCloseMemHandle(peer)") == 0


def test_threads_that_work_at_random_lose_nothing(gpu):
    results = suspend_often.survive(suspends=4, standbys=4, threads=3)
    assert results["steps"] > 0


def test_calls_that_are_made_during_a_sleep_take_effect_after_it(simulated, tmp_path):
    (tmp_path / "plugin.c").write_text(
        "int cuMemAlloc_v2(); void *buffer;"
        "__attribute__((constructor)) void start(void) { cuMemAlloc_v2(&buffer, 1l << 21); }"
    )
    compile_library(plugin := tmp_path / "plugin.so", tmp_path / "plugin.c")
    with ThreadPoolExecutor() as threads, running([4 * MIB]) as (pid, evaluate):
        program, before = Program(pid), evaluate("buffers.digest()")
        for call in (f"C.CDLL({str(plugin)!r}) and 0", "cuda.driver.cuCtxSetLimit(0, U64(8192))"):
            program.sleep(ASLEEP, 30)
            waiting = threads.submit(evaluate, call)
            eventually(lambda: Path(f"/proc/{pid}/syscall").read_text().startswith("202 "))  # futex
            program.wake()
            assert waiting.result(60) == 0
        assert evaluate("cuda.driver.cuCtxGetLimit(C.byref(it := U64()), 0), it.value") == (0, 8192)
        assert evaluate("buffers.digest()") == before


def test_a_program_that_executes_another_can_sleep_again(simulated):
    with running([4 * MIB]) as (pid, evaluate):
        program = Program(pid)
        assert program.sleep(STANDBY, 30) and program.wake()
        assert evaluate("os.execv(sys.executable, sys.orig_argv)") == pid
        program, digest = Program(pid), evaluate("buffers.digest()")
        assert program.sleep(ASLEEP, 30) and program.wake()
        assert evaluate("buffers.digest()") == digest


def test_memory_is_left_to_the_driver_once_calls_can_miss_the_gate(gpu, tmp_path):
    (tmp_path / "empty.c").touch()
    compile_library(library := tmp_path / "empty.so", tmp_path / "empty.c")
    table = "__import__('ray_ckpt.gpu.inside.allocator', fromlist=['Table']).Table().left"
    with running([4 * MIB]) as (pid, evaluate):
        program, digest = Program(pid), evaluate("buffers.digest()")
        for left in (0, 4 * MIB):
            assert program.sleep(ASLEEP, 30) and program.wake()
            assert evaluate(f"buffers.digest(), {table}['unsupported']") == (digest, left)
            evaluate(f"bool(C.CDLL({str(library)!r}, os.RTLD_DEEPBIND))")


def test_driver_only_gives_the_staging_buffer_huge_pages_and_uses_it_again(simulated):
    def staging(pid):
        """The address of the one large mapping that asks for huge pages."""
        found, start = [], None
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            if "-" in line.split()[0]:
                start, end = (int(word, 16) for word in line.split()[0].split("-"))
            elif line.startswith("VmFlags") and " hg" in line and end - start > 40 * MIB:
                found.append(start)
        (address,) = found
        return address

    with running([40 * MIB], "--driver-only") as (pid, evaluate):
        addresses = set()
        for _ in range(2):
            digest = evaluate("buffers.scribble() or buffers.digest()")
            cli("suspend", pid)
            addresses.add(staging(pid))
            cli("resume", pid)
            addresses.add(staging(pid))
            assert evaluate("buffers.digest()") == digest
        assert len(addresses) == 1

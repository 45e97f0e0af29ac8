"""The driver never checkpoints ranks that would then fault a GPU, or that would hang it."""

import os
import subprocess
import sys

import pytest

from ray_ckpt.errors import NotCapturable
from ray_ckpt.gpu import guard
from ray_ckpt.gpu.sleep_plan import ASLEEP
from tests.gpu.rank_programs import Prepared, Unconnected
from tests.gpu.test_commands import IN_PYTHON
from tests.gpu.test_ranks import SUMS, start
from tests.support.cuda.ranks import Ranks
from tests.support.ports import free_port
from tests.workloads.command.launches import Launch

STATIC_NCCL = "__import__('tests.gpu.rank_programs', fromlist='_').bind_as_nccl(self.rank)"
MULTICAST = "self.cuda.driver.cuMulticastCreate(C.byref(U64()), C.byref(C.c_uint(2)))"
# One rank of a communicator of two. It says when it is ready, and runs until its input ends.
COMPILED_RANK = """
#include <stdio.h>
#include <unistd.h>
struct id { char bytes[128]; };
int cudaSetDevice(int), ncclGetUniqueId(struct id *);
int ncclCommInitRank(void **, int, struct id, int);
int main(void) {
  struct id id;
  void *communicator;
  if (ncclGetUniqueId(&id)) return 1;
  int rank = !fork();
  if (cudaSetDevice(rank) || ncclCommInitRank(&communicator, 2, id, rank)) return 1;
  if (!rank) puts("ready"), fflush(stdout);
  return getchar();
}
"""


class WithCompiledRanks:
    def __init__(self, program):
        self.child = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.child.stdout.readline() == b"ready\n"


def assert_refused_untouched(engine, simulated, *causes):
    assert engine.info.origin == "cold"
    for cause in causes:
        assert cause in engine.info.reason
    assert "gpu.scan" not in engine.info.timings
    assert simulated.driver_checkpoints == 0


def test_ranks_on_one_gpu_are_neither_captured_nor_checkpointed_for_a_sleep(simulated, monkeypatch):
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    with start(Ranks, (0, 0)) as engine:
        cause = f"share {simulated.uuid(1)}, and use NCCL"
        assert_refused_untouched(engine, simulated, cause, "Give each rank a GPU of its own")
        assert engine._sleeper.sizes().must_keep_context
        engine.suspend()
        assert engine._sleeper.sleep(ASLEEP, 1) is None
        engine.resume()
        assert engine.call("canary") == SUMS
    assert (simulated.driver_checkpoints, simulated.faults) == (0, 0)


@pytest.mark.long
def test_processes_that_may_become_ranks_on_one_gpu_are_never_checkpointed(simulated, monkeypatch):
    """PyTorch makes a communicator only at its first use, which may come after a restore."""
    monkeypatch.setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1")
    with start(Prepared, (0, 0), "None", False) as engine:
        assert_refused_untouched(engine, simulated, "Unset NCCL_MULTI_RANK_GPU_ENABLE")
        engine.suspend()
        engine.resume()
        engine.call("join")
        assert engine.call("canary") == SUMS[:2]
    assert (simulated.driver_checkpoints, simulated.faults) == (0, 0)


@pytest.mark.long
def test_a_copy_whose_processes_become_ranks_is_checked_again_for_a_sleep(simulated):
    simulated.equip(gpus=(1, 2))
    with start(Prepared, (0, 1), "None", False) as engine:
        assert engine.info.origin == "captured", engine.info.reason
        checkpoints = simulated.driver_checkpoints
        engine.call("join")
        engine.call("each", "evaluate", MULTICAST)
        engine.suspend()
        assert engine._sleeper.sizes().must_keep_context
        assert simulated.driver_checkpoints == checkpoints


@pytest.mark.long
def test_communicators_of_one_rank_are_no_obstacle(simulated, monkeypatch):
    monkeypatch.setenv("NCCL_HOSTID", "the same in both")
    with start(Unconnected) as first, start(Unconnected, mode="require") as second:
        second.suspend()
        second.resume()
        assert first.call("canary") == second.call("canary")


def test_an_old_nccl_is_refused_with_the_version_that_is_needed(simulated):
    simulated.equip(gpus=(1, 2))
    with start(Ranks, (0, 1), simulated.old_nccl) as engine:
        assert_refused_untouched(engine, simulated, "NCCL 2.27.5", "Install NCCL 2.29.7 or later")
        assert engine.call("canary") == SUMS


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        pytest.param(STATIC_NCCL, "cannot suspend its communicators", id="static"),
        pytest.param(MULTICAST, "multicast object", id="multicast", marks=pytest.mark.long),
        pytest.param(
            "os.putenv('NCCL_NVLS_ENABLE', '1')",
            "Set NCCL_NVLS_ENABLE=0.",
            id="setting",
            marks=pytest.mark.long,
        ),
    ],
)
def test_what_suspending_nccl_does_not_release_is_refused(simulated, expression, cause):
    simulated.equip(gpus=(1, 2))
    join = expression != STATIC_NCCL
    with start(Prepared, (0, 1), expression, join) as engine:
        assert_refused_untouched(engine, simulated, cause)
        assert engine.call("canary") == (SUMS[:2] if join else None)


@pytest.mark.long
def test_no_memory_is_unmapped_if_nccl_may_have_shared_it(simulated, monkeypatch):
    simulated.equip(gpus=(1, 2))
    monkeypatch.setenv("NCCL_GRAPH_REGISTER", "1")
    with start(Ranks, mode="off") as engine:
        with pytest.raises(NotCapturable, match="Leave NCCL_GRAPH_REGISTER unset"):
            engine.suspend()
        assert engine.call("canary") == SUMS


@pytest.mark.long
def test_ranks_that_are_not_python_are_refused(simulated, tmp_path):
    simulated.equip(gpus=(1, 2))
    (tmp_path / "ranks.c").write_text(COMPILED_RANK)
    program = str(tmp_path / "ranks")
    link = [simulated.runtime, simulated.nccl]
    subprocess.run(["cc", "-o", program, tmp_path / "ranks.c", *link], check=True)
    with start(WithCompiledRanks, program) as engine:
        assert_refused_untouched(engine, simulated, "(ranks) is one of several NCCL ranks")
        engine.suspend()
        engine.resume()
    assert simulated.driver_checkpoints == 0


@pytest.mark.parametrize(
    ("variables", "source", "cause"),
    [
        ({"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, "", "Unset NCCL_MULTI_RANK_GPU_ENABLE"),
        ({"NCCL_HOSTID": "other"}, "", "Unset NCCL_HOSTID"),
        ({}, "bind_as_nccl(1)", "one of several NCCL ranks"),
        ({}, "os.fork() or (bind_as_nccl(1), print(), sys.stdin.read()); bind_as_nccl(0)", "ranks"),
    ],
    ids=["allowed", "host-id", "rank-1", "rank-0"],
)
def test_any_program_that_may_be_such_a_rank_is_not_suspended(simulated, variables, source, cause):
    script = (
        "import os, sys; from tests.gpu.rank_programs import Cuda, bind_as_nccl\n"
        f"Cuda().malloc(4096)\n{source}\nprint(); sys.stdin.read()"
    )
    suspend = (
        "import sys; from ray_ckpt.gpu import any_program, sleep_plan\n"
        "any_program.Program(int(sys.argv[1])).sleep(sleep_plan.ASLEEP, 5)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-uc", script], env=os.environ | variables, **pipes
    ) as it:
        for _ in range(1 + source.count("fork")):
            it.stdout.readline()
        command = [sys.executable, "-c", suspend, str(it.pid)]
        assert cause in subprocess.run(command, capture_output=True, text=True).stderr
    assert simulated.driver_checkpoints == 0


@pytest.mark.long
def test_the_suspend_command_says_what_stayed(simulated):
    port = free_port()
    server = IN_PYTHON.replace("import Buffers", "import Sharing").replace(
        "Buffers()", "Sharing(4096)"
    )
    words = ["--port", port, "--", sys.executable, "-c", server, port]
    with Launch("--mode=off", "--listen=127.0.0.1:0", *words) as launch:
        line = launch.line()
        command = [os.path.join(os.path.dirname(sys.executable), "ray-ckpt")]
        pid = str(launch.process.pid)
        said = subprocess.check_output([*command, "suspend", pid], text=True)
        assert "Its CUDA contexts and the memory that its ranks share stay" in said
        subprocess.run([*command, "resume", pid], check=True)
        assert launch.line() == line
    assert simulated.driver_checkpoints == 0


def process(name, *communicators, host_id=""):
    return {
        "name": name,
        "uses_gpu": True,
        "communicators": [
            {"size": size, "rank": rank, "ordinal": 0, "uuid": uuid}
            for size, rank, uuid in communicators
        ],
        "has_other_communicators": False,
        "shares_memory": False,
        "has_multicast": False,
        "shared_gpu_variable": "NCCL_HOSTID" if host_id else "",
        "host_id": host_id,
        "old_nccl": "",
        "wrong_settings": [],
    }


@pytest.mark.parametrize(
    ("processes", "cause"),
    [
        ([process("a", (2, 0, "G0"), (2, 1, "G1"))], None),
        ([process("a", (2, 0, "G0"), (2, 1, "G0"))], "2 ranks share G0"),
        ([process("a", (2, 0, "G0")), process("b")], "outside the engine"),
        ([process("a", (2, 0, "G0")), process("b", (2, 1, "G1")), process("c")], None),
        ([process("a", host_id="x"), process("b", host_id="x")], None),
        ([process("a", host_id="x"), process("b")], "Unset NCCL_HOSTID"),
    ],
)
def test_the_guard_counts_ranks_and_gpus(processes, cause):
    obstacle = guard.obstacle(processes)
    assert cause in str(obstacle) if cause else obstacle is None

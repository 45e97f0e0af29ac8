"""Two ranks of torch.distributed, on the CPU and on ONE real GPU.

An NCCL kernel in a restored process faults a GPU that its ranks share. So the test with NCCL takes
the driver's checkpoint away from its ranks, and runs no collective until it has seen that none was
asked for. It needs NCCL 2.30 or later, and NCCL_MULTI_RANK_GPU_ENABLE=1.
"""

import multiprocessing
import os

import pytest

from ray_ckpt import Engine
from ray_ckpt.gpu import driver

COUNT = 4 << 20  # numbers in each rank


def run_rank(connection, rank, backend, device):
    import torch
    import torch.distributed as dist

    checkpoints = []

    def refuse_checkpoint(pid):
        checkpoints.append(pid)
        raise RuntimeError("the driver was about to checkpoint an NCCL rank")

    options = {}
    if backend == "nccl":
        driver.checkpoint = refuse_checkpoint
        options["device_id"] = torch.device(device)  # this makes the communicator, with no kernel
    torch.manual_seed(rank)
    numbers = torch.randint(1000, (COUNT,))
    numbers = numbers.float().to(device)
    dist.init_process_group(backend, "tcp://127.0.0.1:29500", rank=rank, world_size=2, **options)

    def total(tensor):
        return int(tensor.cpu().double().sum())

    def all_reduce():
        assert not checkpoints
        dist.all_reduce(summed := numbers.clone())
        return total(summed)

    requests = {
        "own_total": lambda: total(numbers),
        "all_reduce": all_reduce,
        "checkpoints": lambda: len(checkpoints),
    }
    while True:
        connection.send(requests[connection.recv()]())


class TwoRanks:
    def __init__(self, backend, device):
        self.token = os.urandom(8).hex()
        self.backend = backend
        self.connections = []
        context = multiprocessing.get_context("spawn")
        for rank in range(2):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, backend, device)
            context.Process(target=run_rank, args=arguments, daemon=True).start()
            theirs.close()
            self.connections.append(ours)
        self.ask("own_total")

    def ask(self, request):
        for connection in self.connections:
            connection.send(request)
        return [connection.recv() for connection in self.connections]

    def canary(self):
        return self.ask("all_reduce" if self.backend == "gloo" else "own_total")

    def get_token(self):
        return self.token


def start(backend, device, **options):
    return Engine.start(TwoRanks, args=(backend, device), network="private", **options)


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda:0", marks=pytest.mark.gpu)],
)
def test_ranks_with_gloo_are_captured_restored_and_woken(device, monkeypatch):
    monkeypatch.delenv("NCCL_MULTI_RANK_GPU_ENABLE", raising=False)  # the guard would refuse
    with start("gloo", device) as engine:
        assert engine.info.origin == "captured", engine.info.reason
        token = engine.call("get_token")
        expected = [sum(engine.call("ask", "own_total"))] * 2
    with start("gloo", device, mode="require") as engine:
        assert engine.call("get_token") == token
        assert engine.call("ask", "all_reduce") == expected
        for keep_context in (True, False):
            engine.suspend(keep_context=keep_context)
            assert not engine._sleeper.sizes().must_keep_context
            engine.resume()
            assert engine.call("ask", "all_reduce") == expected


@pytest.mark.gpu
@pytest.mark.skipif(
    os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1", reason="NCCL refuses ranks on one GPU"
)
def test_ranks_with_nccl_on_one_gpu_are_never_checkpointed(monkeypatch):
    monkeypatch.setenv("NCCL_MAX_CTAS", "4")  # the kernels of both ranks must fit on the GPU
    with start("nccl", "cuda:0") as engine:
        assert engine.info.origin == "cold"
        assert "and use NCCL" in engine.info.reason
        assert engine._sleeper.sizes().must_keep_context
        expected = [sum(engine.call("ask", "own_total"))] * 2
        for _ in range(3):  # the first sleep comes before any collective, and the others after one
            engine.suspend()
            assert engine._sleeper.sizes().saved_in_ram >= 2 * 4 * COUNT
            engine.resume()
            assert engine.call("ask", "checkpoints") == [0, 0]
            assert engine.call("ask", "all_reduce") == expected

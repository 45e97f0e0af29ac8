"""vLLM's own sleep mode at level 1, to compare with gateway_turns and gateway_swap.

Run it with vLLM's Python. Two servers take turns on a GPU. Their KV caches are small, so that both
can start at once.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.servers import served_model
from benchmarks.shared import Results, medians, say

FLAGS = "--enable-sleep-mode", "--kv-cache-memory-bytes=13G", "--gpu-memory-utilization=0.3"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_model_arguments(parser)
    parser.set_defaults(default_kernels=True)
    parser.add_argument("--runs", type=int, default=15)


def run(args: argparse.Namespace) -> Results:
    model = served_model.ServedModel("vllm", args)
    command = [*model.normal_command(), *FLAGS]
    rows = []
    with (
        model.running("sleep-mode-1", command) as old,
        model.running("sleep-mode-2", command) as new,
        ThreadPoolExecutor() as threads,
    ):
        list(threads.map(lambda it: it.first_token(*model.kind.first_request), (old, new)))
        # The first sleep takes many seconds, because it pins host memory.
        list(threads.map(lambda it: it.call("/sleep?level=1", {}), (old, new)))
        old.call("/wake_up", {})
        for _ in range(1 + args.runs):
            model.kind.sample(old, 1, 24)
            time.sleep(0.3)
            began = time.perf_counter()
            old.call("/sleep?level=1", {})
            asleep = time.perf_counter()
            new.call("/wake_up", {})
            new.call(*model.kind.first_request)
            answered = time.perf_counter()
            rows.append((asleep - began, answered - asleep, answered - began))
            say("  sleep {:.3f} s, to the first token {:.3f} s".format(*rows[-1]))
            old, new = new, old
    return medians(("sleep", "wake to first token", "swap"), rows[1:])

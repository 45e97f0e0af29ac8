"""What the check of inputs adds to a restore, for an engine that loaded a transformers model."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from contextlib import closing

import msgspec

from benchmarks.shared import Results
from ray_ckpt import Engine
from ray_ckpt.inputs.check import check
from ray_ckpt.inputs.recorded import Inputs
from ray_ckpt.lifecycle.state import State
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.store.repository import Repository
from ray_ckpt.workloads.python.workload import ClassWorkload


class Model:
    def __init__(self, name: str) -> None:
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(name)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)


def seconds_to_check(inputs: Inputs, launch: Launch) -> float:
    began = time.perf_counter()
    if change := check(inputs, launch):
        raise SystemExit(f"An input changed during the benchmark: {change}")
    return time.perf_counter() - began


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")


def run(args: argparse.Namespace) -> Results:
    with tempfile.TemporaryDirectory() as top, closing(asyncio.new_event_loop()) as loop:
        os.environ["RAY_CKPT_CACHE_DIR"] = f"{top}/first"
        with Engine.start(Model, (args.model,), store=f"{top}/store") as engine:
            if engine.info.origin != "captured":
                raise SystemExit(f"No snapshot was made: {engine.info.reason}")
        (manifest,) = Repository(f"{top}/store").manifests()
        inputs, launch = State.of(manifest).inputs, ClassWorkload(Model, (), {}, loop).launch()
        os.environ["RAY_CKPT_CACHE_DIR"] = f"{top}/second"
        return {
            "paths": len(inputs.files.kinds),
            "bytes_in_manifest": len(msgspec.msgpack.encode(inputs)),
            "first_check_seconds": seconds_to_check(inputs, launch),  # from the page cache
            "later_check_seconds": statistics.median(
                seconds_to_check(inputs, launch) for _ in range(21)
            ),
        }

"""Files in RAM to the GPU: the transfer engine against the weight loaders that are installed.

All read the same number of bytes from the same file system. Each clock starts with a CUDA context
at hand and covers pinning, allocation and the copy. Only the transfer engine checks what arrives.
The loaders use their default settings, each in its own process, after one load that is not counted.
"""

import argparse
import importlib
import importlib.util
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.shared import Results, in_new_process, say
from ray_ckpt.bench import bare, link
from ray_ckpt.bench.measure import LOADING
from ray_ckpt.gpu import devices
from ray_ckpt.gpu.capture import save
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.node import libc
from ray_ckpt.snapshot.blobs import OpenBlobs
from ray_ckpt.timing import Phases

LOADERS = ("instanttensor", "fastsafetensors", "safetensors")
FILE_SIZE = 2 << 30


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path

    def create(self, name: str) -> int:
        return os.open(self.path, libc.O_TMPFILE | os.O_RDWR, 0o600)


def transfer_engine(folder: str, size: int, runs: int) -> float:
    rates = []
    with (
        bare.started("ray_ckpt.bench.model:Weights", size, devices.preload(os.environ)) as tree,
        closing(OpenBlobs(Folder(folder))) as files,
    ):
        device, blobs = save([tree.main], files, os.environ, Phases())
        for _ in range(runs if device else 0):
            phases = Phases()
            with closing(Loader(os.environ)) as loader:
                loader.load(device, blobs, files, phases)  # type: ignore[arg-type]
                loader.wait()
            seconds = sum(phases.report()[name] for name in LOADING)
            rates.append(sum(blob.size for blob in blobs) / seconds)
    return statistics.median(rates)


def write(count: int, folder: str) -> None:
    import torch
    from safetensors.torch import save_file

    shape, like = (4096, 8192), {"device": "cuda", "dtype": torch.bfloat16}
    tensors = [torch.randn(*shape, **like).cpu() for _ in range(FILE_SIZE >> 26)]
    for file in range(count):
        named = {f"{file}.{index}": tensor for index, tensor in enumerate(tensors)}
        save_file(named, f"{folder}/{file}.safetensors")


def load(name: str, files: list[str]) -> Any:
    """Returns whatever keeps the tensors alive."""
    if name == "instanttensor":
        with importlib.import_module(name).safe_open(files, framework="pt", device=0) as opened:
            return [tensor for _, tensor in opened.tensors()]
    if name == "fastsafetensors":
        opened = importlib.import_module(name).fastsafe_open(files, device="cuda:0", nogds=True)
        return opened, list(map(opened.get_tensor, opened.keys()))
    load_file = importlib.import_module("safetensors.torch").load_file
    return [load_file(file, device="cuda") for file in files]


def measure(name: str, runs: int, folder: str) -> float:
    import torch

    files, rates = sorted(map(str, Path(folder).glob("*.safetensors"))), []
    torch.zeros(1, device="cuda")
    for _ in range(1 + runs):
        began = time.perf_counter()
        kept = load(name, files)
        torch.cuda.synchronize()
        rates.append(len(files) * FILE_SIZE / (time.perf_counter() - began))
        if name == "fastsafetensors":
            kept[0].__exit__(None, None, None)
        del kept  # torch's cache keeps the memory, which favours the loader
    return statistics.median(rates[1:])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", default="/dev/shm")
    parser.add_argument("--files", type=int, default=8, help="of 2 GiB each")
    parser.add_argument("--runs", type=int, default=5)


def run(args: argparse.Namespace) -> Results:
    rates = {"pinned copy": link.rates()[0]}
    rates["ray-ckpt"] = transfer_engine(args.folder, args.files * FILE_SIZE, args.runs)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        in_new_process(write, args.files, folder)
        for name in filter(importlib.util.find_spec, LOADERS):
            try:
                rates[name] = in_new_process(measure, name, args.runs, folder)
            except Exception as error:
                say(f"{name} failed: {error!r}")
    return {
        "gb_per_second": {name: rate / 1e9 for name, rate in rates.items()},
        "not installed, or failed": [name for name in LOADERS if name not in rates],
    }

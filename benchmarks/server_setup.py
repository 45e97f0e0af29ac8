"""The environment and the model in which the benchmarks run SGLang and vLLM."""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from llama_model import SHAPES

ON_GPU = os.path.exists("/dev/nvidiactl")
TOKENS = 32 if ON_GPU else 8  # of each sample that is compared
PROJECT = Path(__file__).resolve().parent.parent
CACHE_VARIABLES = (
    "TRITON_CACHE_DIR TVM_FFI_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR "
    "SGLANG_CACHE_DIR SGLANG_DG_CACHE_DIR CUDA_CACHE_PATH FLASHINFER_WORKSPACE_BASE "
    "VLLM_CACHE_ROOT"
)


def environment(kind: Any, work: Path, python: str = sys.executable) -> dict[str, str]:
    caches = work / "compile-caches"
    defaults = {"CUDA_HOME": "/usr/local/cuda", **kind.gpu_env} if ON_GPU else {}
    env = {**defaults, "TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
    env |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    env["VLLM_SERVER_DEV_MODE"] = "1"  # opens its routes for sleeping and for new weights
    env |= {"NCCL_SOCKET_IFNAME": "lo", "RAY_CKPT_CACHE_DIR": str(work / "node-cache")}
    env |= {name: str(caches / name.lower()) for name in CACHE_VARIABLES.split()}
    env["PATH"] = os.pathsep.join([os.path.dirname(python), env["PATH"]])
    env["HF_HOME"] = env.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
    env["HOME"] = str(caches / "home")  # whatever is cached there goes with the rest
    criu = PROJECT / ".tools/criu/bin/criu"
    return {"RAY_CKPT_CRIU": str(criu), **env} if criu.exists() else env


def flags(kind: Any, model: str) -> list[str]:
    own = (kind.gpu_flags if ON_GPU else kind.cpu_flags).split()
    return [*kind.model_flag, model, *own, *kind.admin_flags]


def folder(args: argparse.Namespace, kind: Any) -> Path:
    """For one server's caches, logs and results."""
    (own := Path(args.work, kind.package)).mkdir(parents=True, exist_ok=True)
    return own.resolve()


def normal_launch_file(work: Path, words: list[str]) -> Path:
    """Where the benchmarks keep the tokens and times of a warm normal launch with these flags."""
    return work / f"normal-{hashlib.sha256(str(words).encode()).hexdigest()[:12]}.json"


def store(args: argparse.Namespace) -> str:
    """One for all benchmarks, so that each can use the snapshots of the others."""
    return str(Path(args.store or args.work).resolve() / "snapshots")


def generated_model(args: argparse.Namespace, seed: int, python: str = sys.executable) -> str:
    folder = args.work.resolve() / f"model-{args.shape}-{args.layers}-{seed}"
    if not (folder / "config.json").exists():
        script = Path(__file__).with_name("llama_model.py")
        words = [python, script, args.shape, args.tokenizer, folder, args.layers, seed]
        subprocess.run(list(map(str, words)), check=True, timeout=args.step_limit)
    return str(folder)


def parser(doc: str | None, needs_shape: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--work", type=Path, required=True, help="for the model, caches, logs and results")
    add("--store", type=Path, help="a folder for the snapshots, best in RAM (default: --work)")
    add("--shape", choices=SHAPES, required=needs_shape, help="generate a model of this shape")
    add("--layers", type=int, default=0, help="of the generated model")
    add("--tokenizer", type=Path, required=needs_shape, help="a folder with one, for --shape")
    return parser


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)

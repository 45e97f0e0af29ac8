"""A model under SGLang or vLLM: its weights, its flags and environment, and ways to launch it."""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from benchmarks import records
from benchmarks.servers import llama_model, one_gpu, qwen_model
from benchmarks.servers.kinds import KINDS
from benchmarks.servers.process import ON_GPU, Server, wait_for_an_empty_gpu
from benchmarks.shared import Results, locked, say

SAMPLE_TOKENS = 32 if ON_GPU else 8  # the length of each answer that is compared
_SMALL_SAMPLE_TOKENS = 3
_NORMAL_LAUNCHES = ("cold", "compiling", "warm")  # the names under which their results are saved
_CACHE_VARIABLES = (
    "TRITON_CACHE_DIR TVM_FFI_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR "
    "SGLANG_CACHE_DIR SGLANG_DG_CACHE_DIR CUDA_CACHE_PATH FLASHINFER_WORKSPACE_BASE "
    "VLLM_CACHE_ROOT"
)


def add_model_arguments(parser: argparse.ArgumentParser, needs_shape: bool = True) -> None:
    add = parser.add_argument
    add("--work", type=Path, required=True, help="a folder for models, caches, logs and results")
    add("--store", type=Path, help="a folder for the snapshots, best in RAM (default: --work)")
    shapes = [*llama_model.SHAPES, qwen_model.SHAPE]
    add("--shape", choices=shapes, required=needs_shape, help="of a model to generate")
    add("--layers", type=int, default=0, help="of the generated model (default: its shape's)")
    add("--tokenizer", type=Path, required=needs_shape, help="a folder with SmolLM2's JSON files")
    add("--step-limit", type=float, default=900, help="seconds that one server may run")
    add(
        "--label",
        default="current",
        help="to compare two versions of ray-ckpt in one --work folder, give each a label: it gets "
        "its own node cache and results, and shares the models and the normal launches",
    )


def add_rank_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=int, default=1, choices=(1, 2, 4, 8), help="for tensor parallelism")
    add(
        "--one-gpu",
        type=_library,
        metavar="NCCL",
        help="put all ranks on one GPU, with this libnccl.so.2: see benchmarks/servers/one_gpu.py",
    )
    add(
        "--small",
        action="store_true",
        help="a small KV cache, few CUDA graphs, PyTorch's sampler and one short answer to "
        "compare, so that several servers can start side by side on a GPU",
    )
    add("--default-kernels", action="store_true", help="use FlashAttention and FlashInfer")


def _library(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"{path} is not a file")
    return os.path.abspath(path)


def chosen_steps(text: str, known: Sequence[str]) -> list[str]:
    steps = text.split(",")
    if not set(steps) <= set(known):
        raise SystemExit(f"--steps is {text}. Choose among {','.join(known)}.")
    return steps


def store(args: argparse.Namespace) -> str:
    """All benchmarks use one store, so that each can restore the snapshots of the others."""
    return str(Path(args.store or args.work).resolve() / "snapshots")


def empty_store(args: argparse.Namespace) -> str:
    """A store that no benchmark captures into. With the mode `restore`, a server starts cold."""
    return str(args.work.resolve() / "no-snapshots")


def generated_weights(args: argparse.Namespace, seed: int, python: str, env: dict[str, str]) -> str:
    folder = (args.work / f"model-{args.shape}-{args.layers}-{seed}").resolve()
    with locked(folder):
        if (folder / "config.json").exists():
            return str(folder)
        if args.shape == qwen_model.SHAPE:
            qwen_model.write(folder, args.layers)
        else:
            # It runs in the server's environment, which has PyTorch, and frees the GPU at its end.
            words = [llama_model.__file__, args.shape, args.tokenizer, folder, args.layers, seed]
            command = [python, "-P", *map(str, words)]
            subprocess.run(command, env=env, check=True, timeout=args.step_limit)
    return str(folder)


class ServedModel:
    shares_gpu = False  # if true, a server starts without waiting for the GPU to be empty

    def __init__(
        self,
        package: str,
        args: argparse.Namespace,
        seed: int | None = None,
        python: str = sys.executable,
        pythonpath: str | None = None,
        ranks: int = 1,
    ) -> None:
        self.kind = KINDS[package]
        self.args = args
        self.python = python
        self.ranks = ranks
        self._is_small = getattr(args, "small", False)
        self.shares_gpu = self.shares_gpu or self._is_small
        is_qwen = args.shape == qwen_model.SHAPE
        if is_qwen and package != "sglang":
            raise SystemExit(f"--shape {args.shape} runs only under SGLang.")
        self._has_default_kernels = is_qwen or getattr(args, "default_kernels", False)
        self.folder = args.work.resolve() / package
        self.compile_caches = self.folder / "compile-caches"
        self.env = self._environment() | ({"PYTHONPATH": pythonpath} if pythonpath else {})
        os.makedirs(self.env["HOME"], exist_ok=True)
        if args.shape:
            seed = self.kind.seed if seed is None else seed
            self.weights = generated_weights(args, seed, python, self.env)
        else:
            self.weights = args.model
        self.flags = [*self.kind.model_flag, self.weights, *self._own_flags().split()]
        if is_qwen:
            self.flags += qwen_model.FLAGS.split()
            folders = [self.env.get("PYTHONPATH"), f"{self.weights}/{qwen_model.PLUGIN_FOLDER}"]
            self.env = qwen_model.ENVIRONMENT | self.env
            self.env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        if ranks > 1:
            self.flags += ["--tensor-parallel-size", str(ranks)]
        if ranks > 1 and args.one_gpu:
            self.flags += one_gpu.FLAGS[package].split()
            self.env |= one_gpu.environment(args.one_gpu)
        self.flags += [*self.kind.admin_flags, *getattr(args, "server_words", [])]
        if args.shape and args.shape.endswith("fp8"):
            self.flags += ["--load-format", "dummy"]

    def normal_command(self) -> list[str]:
        """The server's own command, without ray-ckpt."""
        return [self.python, *self.kind.normal, *self.flags]

    def cold_command(self) -> list[str]:
        """A launch under ray-ckpt that neither captures nor restores."""
        if any(word.startswith(("--snapshot-", "--snapshot_")) for word in self.flags):
            raise SystemExit("This run uses no snapshot, so leave out the --snapshot-* flags.")
        self.env["RAY_CKPT_MODE"] = "restore"
        return self.fast_command("restore", empty_store(self.args))

    def fast_command(self, mode: str, folder: str | None = None) -> list[str]:
        program = shutil.which(f"{self.kind.package}-fast-launch", path=self.env["PATH"])
        # A wheel that was only unpacked has no programs.
        module = [self.python, "-P", "-m", f"{self.kind.package}_ext.launcher"]
        options = ["--snapshot-store", folder or store(self.args), "--snapshot-mode", mode]
        return [*([program] if program else module), *options, *self.flags]

    @contextmanager
    def running(self, name: str, command: list[str]) -> Iterator[Server]:
        """Start a server on an empty GPU. After an error, show the end of its log."""
        if not self.shares_gpu:
            wait_for_an_empty_gpu()
        os.makedirs(self.env["HOME"], exist_ok=True)
        try:
            with closing(Server(command, self.env, self.log(name), self.args.step_limit)) as server:
                yield server
        except Exception:
            tail = self.log(name).read_text(errors="replace").splitlines()[-45:]
            say("\n".join(f"  | {line[-400:]}" for line in tail))
            raise

    def compile_before_capture(self) -> None:
        """Have a normal launch do the compiling, if that would change the snapshot's results.

        On a GPU, a vLLM that compiles can differ in the last bits from one that loads what was
        compiled. The `reference` loads it, so the capture must load it too.
        """
        is_affected = ON_GPU and self.kind.package == "vllm" and not self._is_small
        if is_affected and not any(map(self.saved, _NORMAL_LAUNCHES)):
            self.normal_launch("compiling")

    def capture(self, name: str, command: list[str]) -> float:
        """Run a command whose mode is "create", and return its seconds."""
        self.compile_before_capture()
        with self.running(name, command) as server:
            if status := server.wait_for_exit():
                raise RuntimeError(f"the launcher exited with status {status}")
            return server.elapsed()

    def sample(self, server: Any) -> Any:
        """Tokens and log-probabilities, computed without help from the prefix cache."""
        self.kind.flush(server)
        if self._is_small:
            return self.kind.sample(server, 1, _SMALL_SAMPLE_TOKENS)
        return self.kind.sample(server, 4, SAMPLE_TOKENS)

    def normal_sample(self) -> Any:
        """The `sample` of a normal launch. Benchmarks that run side by side share one launch."""
        with locked(self.results_file("sample")):
            if saved := self.saved("sample"):
                return saved["sample"]
            with self.running("normal", self.normal_command()) as server:
                server.first_token(*self.kind.first_request)
                server.wait_until_healthy()
                sample = self.sample(server)
            self.save("sample", {"sample": sample})
            return sample

    def normal_launch(self, step: str, throughput: Any = None, sample: Any = None) -> Results:
        """Time a normal launch, and save its results.

        `throughput` measures the running server, and `sample` replaces the method of that name.
        """
        with self.running(step, self.normal_command()) as server:
            result: Results = {"first_token": server.first_token(*self.kind.first_request)}
            say(f"{step}: first token after {result['first_token']:.2f} s")
            server.wait_until_healthy()
            result["sample"] = (sample or self.sample)(server)
            result["throughput"] = throughput(server) if throughput else []
            result["exit"] = server.terminate()
        self.save(step, result)
        return result

    def reference(self) -> Results:
        """A normal launch with warm compile caches, whose tokens a restored server must give.

        Call it after a capture, when those caches are full.
        """
        return self.saved("warm") or self.normal_launch("warm")

    def save(self, step: str, result: Results) -> None:
        self.results_file(step).write_text(json.dumps({**result, "command": records.command()}))

    def saved(self, step: str) -> Results | None:
        path = self.results_file(step)
        return json.loads(path.read_bytes()) if path.exists() else None

    def results_file(self, step: str) -> Path:
        """Results are kept for each set of flags and, if ray-ckpt took part, for each label."""
        digest = hashlib.sha256(str(self.flags).encode()).hexdigest()[:12]
        label = "" if step in (*_NORMAL_LAUNCHES, "sample") else f"-{self.args.label}"
        return self.folder / f"{step}{label}-{digest}.json"

    def log(self, name: str) -> Path:
        return self.folder / f"{name}-{self.args.label}.log"

    def _own_flags(self) -> str:
        if not ON_GPU:
            return self.kind.cpu_flags
        flags = self.kind.default_kernel_flags if self._has_default_kernels else self.kind.gpu_flags
        return f"{flags} {self.kind.small_flags}" if self._is_small else flags

    def _environment(self) -> dict[str, str]:
        caches = self.compile_caches
        kernels = {} if self._has_default_kernels else self.kind.gpu_env
        kernels = kernels | (self.kind.small_env if self._is_small else {})
        defaults = {"CUDA_HOME": "/usr/local/cuda", **kernels} if ON_GPU else {}
        env = {**defaults, "TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
        env |= {"SGLANG_HOST_IP": "127.0.0.1", "VLLM_HOST_IP": "127.0.0.1"}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
        env["VLLM_SERVER_DEV_MODE"] = "1"  # enables its routes for sleeping and for new weights
        env["RAY_CKPT_CACHE_DIR"] = str(self.folder / f"node-cache-{self.args.label}")
        env |= {name: str(caches / name.lower()) for name in _CACHE_VARIABLES.split()}
        env["PATH"] = os.pathsep.join([os.path.dirname(self.python), env["PATH"]])
        env["HF_HOME"] = env.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
        env["HOME"] = str(caches / "home")  # so that what is cached there is removed with the rest
        return env

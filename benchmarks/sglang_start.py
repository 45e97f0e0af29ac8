"""SGLang from command to first token: a normal launch against sglang-fast-launch.

On a CPU:  scripts/loopback.py .tools/sglang/bin/python benchmarks/sglang_start.py --work DIR
On a GPU:  ... --work DIR --shape 8b --tokenizer FOLDER_WITH_SMOLLM2S_JSON_FILES

Steps, in the order given. Results stay in DIR, so a later run can add to them.
  cold     a normal launch with empty compile caches: the reference tokens and throughput
  capture  --snapshot-mode create
  restore  --snapshot-mode require, several times, with the compile caches gone
  warm     a normal launch with warm compile caches; its throughput is pooled with the first's
  stock    capture and restore through the driver and CRIU alone, with a small KV cache
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sglang_model import SHAPES
from sglang_server import Server, wait_for_an_empty_gpu

STEPS = ("cold", "capture", "restore", "warm", "stock")
CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --grammar-backend none --dtype float32 "
    "--max-total-tokens 2048 --sleep-on-idle"
)
# The backends that need no FlashInfer.
GPU_FLAGS = (
    "--dtype bfloat16 --attention-backend triton --sampling-backend pytorch --grammar-backend none "
    "--cuda-graph-max-bs-decode 64 --cuda-graph-max-bs-prefill 512 --sleep-on-idle"
)
GPU_ENV = {
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "false",
    "CUDA_HOME": "/usr/local/cuda",
}
CACHE_VARIABLES = (
    "TRITON_CACHE_DIR TVM_FFI_CACHE_DIR TORCHINDUCTOR_CACHE_DIR TORCH_EXTENSIONS_DIR "
    "SGLANG_CACHE_DIR SGLANG_DG_CACHE_DIR CUDA_CACHE_PATH FLASHINFER_WORKSPACE_BASE"
)
NORMAL = [sys.executable, "-m", "sglang.launch_server"]
STOCK = """
from msgspec.structs import replace
from sglang_ext import command, launcher

def parse(argv):
    parsed = command.Command.parse(argv)
    return replace(parsed, options=replace(parsed.options, stock=True))

launcher.main(parse)
"""


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work = args, args.work.resolve()
        self.gpu = os.path.exists("/dev/nvidiactl")
        self.caches, self.saved = self.work / "compile-caches", self.work / "results.json"
        self.results: dict[str, Any] = {}
        if self.saved.exists():
            self.results = json.loads(self.saved.read_text())
        self.deadline = time.monotonic() + args.limit
        self.env = self._environment()
        script = shutil.which("sglang-fast-launch", path=self.env["PATH"])
        self.fast = [script] if script else [sys.executable, "-P", "-m", "sglang_ext.launcher"]
        self.flags = ["--model-path", self._model()]
        self.flags += (GPU_FLAGS if self.gpu else CPU_FLAGS).split() + args.flags
        if args.shape and args.shape.endswith("fp8"):
            self.flags += ["--load-format", "dummy"]

    def cold(self) -> dict[str, Any]:
        shutil.rmtree(self.caches, ignore_errors=True)
        return self._normal("cold")

    def warm(self) -> dict[str, Any]:
        return self._normal("warm")

    def capture(self) -> dict[str, Any]:
        return self._capture("capture", self.fast, self.flags)

    def restore(self) -> dict[str, Any]:
        aside, repeats = self.work / "compile-caches-aside", range(self.args.restores)
        shutil.rmtree(aside, ignore_errors=True)
        self.caches.mkdir(exist_ok=True)
        self.caches.rename(aside)  # gone for the servers, and back for the step "warm"
        try:
            runs = [self._restore("restore", self.fast, self.flags, at) for at in repeats]
            compiled = [str(path) for path in self.caches.rglob("*") if path.is_file()]
        finally:
            shutil.rmtree(self.caches, ignore_errors=True)
            aside.rename(self.caches)
        return {
            "first_token": statistics.median(run["first_token"] for run in runs),
            "throughput": [rate for run in runs for rate in run.get("throughput", ())],
            "files_compiled": len(compiled),
            "runs": runs,
        }

    def stock(self) -> dict[str, Any]:
        # The driver copies all device memory to the host, an empty KV cache too.
        flags = [*self.flags, "--max-total-tokens", "32768"] if self.gpu else self.flags
        command = [sys.executable, "-P", "-c", STOCK]
        try:
            self._capture("stock", command, flags)
            return self._restore("stock", command, flags, None)
        finally:
            shutil.rmtree(self._store("stock"), ignore_errors=True)

    def summary(self) -> dict[str, Any]:
        restored, cold = self.results.get("restore"), self.results.get("cold")
        lines = {
            f"first token, {step} (s)": self.results[step]["first_token"]
            for step in ("cold", "warm", "stock", "restore")
            if step in self.results
        }
        if not restored:
            return lines
        runs = restored["runs"]
        for step in {"cold", "warm"} & self.results.keys():
            lines[f"{step} / restore"] = self.results[step]["first_token"] / restored["first_token"]
        samples = [run["sample"] for run in runs]
        lines["restores agree with each other"] = all(one == samples[0] for one in samples)
        if cold:
            same = all(one == cold["sample"] for one in samples)
            lines["tokens and log-probabilities identical to a normal launch's"] = same
        if cold and cold["throughput"] and restored["throughput"]:
            normal = cold["throughput"] + self.results.get("warm", {}).get("throughput", [])
            rates = statistics.median(normal), statistics.median(restored["throughput"])
            lines["tokens a second, normal"], lines["tokens a second, restored"] = rates
            lines["throughput, restored / normal"] = rates[1] / rates[0]
        lines["snapshot (GB)"] = runs[0]["bytes"] / 1e9
        lines["weights (GB)"] = runs[0]["weight_bytes"] / 1e9
        lines["files compiled by the restored servers"] = restored["files_compiled"]
        return lines

    def _normal(self, name: str) -> dict[str, Any]:
        with self._server(name, [*NORMAL, *self.flags]) as server:
            result: dict[str, Any] = {"first_token": server.first_token()}
            say(f"{name}: first token after {result['first_token']:.2f} s")
            server.wait_until_healthy()
            return result | {"sample": self._sample(server), "throughput": self._throughput(server)}

    def _capture(self, name: str, command: list[str], flags: list[str]) -> dict[str, Any]:
        shutil.rmtree(self._store(name), ignore_errors=True)
        shutil.rmtree(self.env["RAY_CKPT_CACHE_DIR"], ignore_errors=True)  # and failures it recalls
        own = ["--snapshot-store", self._store(name), "--snapshot-mode", "create"]
        with self._server(f"{name}-create", [*command, *own, *flags]) as server:
            if status := server.wait_for_exit():
                raise RuntimeError(f"the launcher exited with status {status}")
            seconds = server.elapsed()
        for line in self._log(f"{name}-create").read_text(errors="replace").splitlines():
            if line.startswith("sglang-fast-launch:") and not line.endswith("..."):
                say(line)
        return {"seconds": seconds}

    def _restore(
        self, name: str, command: list[str], flags: list[str], at: int | None
    ) -> dict[str, Any]:
        own = ["--snapshot-store", self._store(name), "--snapshot-mode", "require"]
        with self._server(f"{name}-{at or 0}", [*command, *own, *flags]) as server:
            seconds = server.first_token()
            info = server.call("/server_info")
            snapshot, memory = info["snapshot"], info["internal_states"][0]["memory_usage"]
            phases = snapshot["timings"]
            phases["launcher and first request"] = seconds - phases.pop("total")
            shown = " ".join(f"{k}={v:.3f}" for k, v in phases.items() if v >= 0.002)
            say(f"{name}: first token after {seconds:.3f} s, tier {snapshot['tier']}: {shown}")
            result = {"first_token": seconds, "phases": phases, "bytes": snapshot["size"]}
            result["weight_bytes"] = self._weight_bytes() or memory["weight"] * 2**30
            result["sample"] = self._sample(server)
            if at in (0, self.args.restores - 1):
                result["throughput"] = self._throughput(server)
            return result

    def _sample(self, server: Server) -> Any:
        sample = server.sample(32 if self.gpu else 8)
        reference = self.results.get("cold", {}).get("sample")
        verdict = "" if not reference else "identical: " if sample == reference else "DIFFERENT: "
        say(f"  {verdict}{sample[0][:3]}")
        return sample

    def _throughput(self, server: Server) -> list[float]:
        if self.args.no_throughput:
            return []
        shape = (64, 128, 256) if self.gpu else (4, 16, 16)
        rates = [server.throughput(*shape) for _ in range(6)]
        say(f"  tokens a second: {' '.join(f'{rate:.1f}' for rate in rates)}")
        return rates[1:]  # a normal launch compiles during the first

    @contextmanager
    def _server(self, name: str, command: list[str]) -> Iterator[Server]:
        if self.gpu:
            wait_for_an_empty_gpu()
        os.makedirs(self.env["HOME"], exist_ok=True)
        limit = min(self.args.step_limit, self.deadline - time.monotonic())
        try:
            with closing(Server(command, self.env, self._log(name), limit)) as server:
                yield server
        except Exception:
            tail = self._log(name).read_text(errors="replace").splitlines()[-45:]
            say("\n".join(f"  | {line[-400:]}" for line in tail))
            raise

    def _log(self, name: str) -> Path:
        return Path(self.work, f"{name}.log")

    def _store(self, name: str) -> str:
        folder = Path(self.args.store or self.work).resolve()
        return str(folder / ("sglang-stock" if name == "stock" else "sglang-snapshots"))

    def _weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in Path(self.flags[1]).glob("*.safetensors"))

    def _environment(self) -> dict[str, str]:
        defaults = GPU_ENV if self.gpu else {}
        env = {**defaults, "TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
        env |= {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"NCCL_SOCKET_IFNAME": "lo", "RAY_CKPT_CACHE_DIR": str(self.work / "node-cache")}
        env |= {name: str(self.caches / name.lower()) for name in CACHE_VARIABLES.split()}
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env["PATH"]])
        env["HF_HOME"] = env.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
        env["HOME"] = str(self.caches / "home")  # whatever is cached there goes with the rest
        criu = Path(__file__).resolve().parent.parent / ".tools/criu/bin/criu"
        return {"RAY_CKPT_CRIU": str(criu), **env} if criu.exists() else env

    def _model(self) -> str:
        args = self.args
        if not args.shape:
            return str(args.model)
        folder = self.work / f"model-{args.shape}-{args.layers}"
        if not (folder / "config.json").exists():
            began, script = time.monotonic(), Path(__file__).with_name("sglang_model.py")
            words = [sys.executable, script, args.shape, args.tokenizer, folder, str(args.layers)]
            subprocess.run(list(map(str, words)), check=True, timeout=args.step_limit)
            say(f"model: written in {time.monotonic() - began:.0f} s")
        return str(folder)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--work", type=Path, required=True, help="for the model, caches, logs and results")
    add("--store", type=Path, help="a folder for the snapshots, best in RAM (default: --work)")
    add("--steps", default="cold,capture,restore,warm")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--shape", choices=SHAPES, help="generate a model of this shape instead")
    add("--layers", type=int, default=0, help="of the generated model")
    add("--tokenizer", type=Path, help="the folder that --shape takes its tokenizer from")
    add("--restores", type=int, default=5)
    add("--no-throughput", action="store_true", help="it takes minutes with a large model")
    add("--step-limit", type=float, default=240, help="seconds for one server")
    add("--limit", type=float, default=420, help="seconds for the whole run")
    add("--json", action="store_true")
    add("flags", nargs="*", help="after --, more flags for SGLang")
    args = parser.parse_args()
    if args.shape and not args.tokenizer:
        parser.error("--shape needs --tokenizer")
    if args.restores < 1 or set(args.steps.split(",")) - set(STEPS):
        parser.error(f"--restores is at least 1, and --steps are among {','.join(STEPS)}")
    return args


def main() -> int:
    args = arguments()
    benchmark, failed = Benchmark(args), []
    for step in args.steps.split(","):
        if time.monotonic() > benchmark.deadline or (step == "restore" and "capture" in failed):
            say(f"{step}: skipped")
            failed.append(step)
            continue
        say(f"== {step}")
        benchmark.results.pop(step, None)
        try:
            benchmark.results[step] = getattr(benchmark, step)()
        except Exception as error:
            say(f"{step}: FAILED: {error!r}")
            failed.append(step)
        benchmark.saved.write_text(json.dumps(benchmark.results))
    summary = benchmark.summary()
    if args.json:
        print(json.dumps({"summary": summary, "failed": failed, **benchmark.results}))
    else:
        for label, value in summary.items():
            print(f"{label}: {value:.3f}" if isinstance(value, float) else f"{label}: {value}")
    return 1 if failed or any(value is False for value in summary.values()) else 0


if __name__ == "__main__":
    sys.exit(main())

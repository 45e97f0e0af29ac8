"""SGLang or vLLM from command to first token: a normal launch against our launcher.

On a CPU:  scripts/loopback.py .tools/vllm/bin/python benchmarks/server_start.py vllm --work DIR
On a GPU:  ... --work DIR --shape 8b --tokenizer FOLDER_WITH_SMOLLM2S_JSON_FILES

Steps, in the order given. Results stay in DIR, so a later run can add to them.
  cold     a normal launch with empty compile caches: the reference tokens and throughput
  capture  --snapshot-mode create
  restore  --snapshot-mode require, several times, with the compile caches gone
  warm     a normal launch with warm compile caches; its throughput is pooled with the first's
  change   capture again with one flag changed: the new chunks, against those of the first capture
  stock    capture and restore through the driver and CRIU alone, with a small KV cache
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import server_setup
from measured_server import Server, wait_for_an_empty_gpu
from server_kinds import KINDS, prompts
from server_setup import say

STEPS = ("cold", "capture", "restore", "warm", "change", "stock")
STOCK = """
from ray_ckpt.bench import baseline
from {}_ext import launcher

baseline.stock()
launcher.main()
"""


class Benchmark:
    def __init__(self, args: argparse.Namespace) -> None:
        self.kind = kind = KINDS[args.server]
        self.args, self.work = args, server_setup.folder(args, kind)
        self.program = f"{kind.package}-fast-launch"
        self.gpu = server_setup.ON_GPU
        self.caches, self.saved = self.work / "compile-caches", self.work / "results.json"
        self.results: dict[str, Any] = {}
        if self.saved.exists():
            self.results = json.loads(self.saved.read_text())
        self.deadline = time.monotonic() + args.limit
        self.env = server_setup.environment(kind, self.work)
        script = shutil.which(self.program, path=self.env["PATH"])
        module = f"{kind.package}_ext.launcher"
        self.fast = [script] if script else [sys.executable, "-P", "-m", module]
        self.model = server_setup.generated_model(args, kind.seed) if args.shape else args.model
        self.flags = server_setup.flags(kind, self.model) + args.flags
        if args.shape and args.shape.endswith("fp8"):
            self.flags += ["--load-format", "dummy"]

    def cold(self) -> dict[str, Any]:
        shutil.rmtree(self.caches, ignore_errors=True)
        return self._normal("cold")

    def warm(self) -> dict[str, Any]:
        result = self._normal("warm")
        server_setup.normal_launch_file(self.work, self.flags).write_text(json.dumps(result))
        return result

    def capture(self) -> dict[str, Any]:
        return self._capture("capture", self.fast, self.flags)

    def change(self) -> dict[str, Any]:
        return self._capture("change", self.fast, [*self.flags, self.kind.other_flag])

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
        flags = [*self.flags, *self.kind.small_cache] if self.gpu else self.flags
        command = [sys.executable, "-P", "-c", STOCK.format(self.kind.package)]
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
        first, second = (self.results.get(it, {}).get("chunks") for it in ("capture", "change"))
        if first and second is not None:
            lines[f"new chunks after {self.kind.other_flag} (%)"] = 100 * second / first
        if not restored:
            return lines
        runs = restored["runs"]
        for step in {"cold", "warm"} & self.results.keys():
            lines[f"{step} / restore"] = self.results[step]["first_token"] / restored["first_token"]
        samples = [run["sample"] for run in runs]
        lines["restores agree with each other"] = all(one == samples[0] for one in samples)
        # The capture loads the compile caches, as the step "warm" does. vLLM's results with them
        # differ in the last bits from those of the launch that compiled.
        warm = self.results.get("warm")
        if reference := warm or cold:
            same = all(one == reference["sample"] for one in samples)
            lines["tokens and log-probabilities identical to a normal launch's"] = same
        if warm and cold and warm["sample"] != cold["sample"]:
            lines["normal launches with empty and with warm caches"] = "differ from each other"
        normal = [rate for launch in (cold, warm) if launch for rate in launch["throughput"]]
        if normal and restored["throughput"]:
            rates = statistics.median(normal), statistics.median(restored["throughput"])
            lines["tokens a second, normal"], lines["tokens a second, restored"] = rates
            lines["throughput, restored / normal"] = rates[1] / rates[0]
        lines["snapshot (GB)"] = runs[0]["bytes"] / 1e9
        if runs[0]["weight_bytes"]:
            lines["weights (GB)"] = runs[0]["weight_bytes"] / 1e9
        lines["files compiled by the restored servers"] = restored["files_compiled"]
        return lines

    def _normal(self, name: str) -> dict[str, Any]:
        with self._server(name, [*self.kind.normal, *self.flags]) as server:
            result: dict[str, Any] = {"first_token": server.first_token(*self.kind.first_request)}
            say(f"{name}: first token after {result['first_token']:.2f} s")
            server.wait_until_healthy()
            result |= {"sample": self._sample(server), "throughput": self._throughput(server)}
            return result | {"exit": server.terminate()}

    def _capture(self, name: str, command: list[str], flags: list[str]) -> dict[str, Any]:
        shutil.rmtree(self.env["RAY_CKPT_CACHE_DIR"], ignore_errors=True)  # it recalls failures
        own = ["--snapshot-store", self._store(name), "--snapshot-mode", "create"]
        before = self._chunk_bytes(name)
        with self._server(f"{name}-create", [*command, *own, *flags]) as server:
            if status := server.wait_for_exit():
                raise RuntimeError(f"the launcher exited with status {status}")
            seconds = server.elapsed()
        for line in self._log(f"{name}-create").read_text(errors="replace").splitlines():
            if line.startswith(f"{self.program}:") and not line.endswith("..."):
                say(line)
        return {"seconds": seconds, "chunks": self._chunk_bytes(name) - before}

    def _restore(
        self, name: str, command: list[str], flags: list[str], at: int | None
    ) -> dict[str, Any]:
        own = ["--snapshot-store", self._store(name), "--snapshot-mode", "require"]
        with self._server(f"{name}-{at or 0}", [*command, *own, *flags]) as server:
            seconds = server.first_token(*self.kind.first_request)
            snapshot, weight_bytes = self.kind.start_info(server)
            phases = snapshot["timings"]
            phases["launcher and first request"] = seconds - phases.pop("total")
            shown = " ".join(f"{k}={v:.3f}" for k, v in phases.items() if v >= 0.002)
            say(f"{name}: first token after {seconds:.3f} s, tier {snapshot['tier']}: {shown}")
            result = {"first_token": seconds, "phases": phases, "bytes": snapshot["size"]}
            result["weight_bytes"] = self._weight_bytes() or weight_bytes
            result["sample"] = self._sample(server)
            if at in (0, self.args.restores - 1):
                result["throughput"] = self._throughput(server)
            return result

    def _sample(self, server: Server) -> Any:
        self.kind.flush(server)
        sample = self.kind.sample(server, server_setup.TOKENS)
        reference = self.results.get("cold", {}).get("sample")
        verdict = "" if not reference else "identical: " if sample == reference else "unlike cold: "
        say(f"  {verdict}{sample[0][:3]}")
        return sample

    def _throughput(self, server: Server) -> list[float]:
        if self.args.no_throughput:
            return []
        batch, length, tokens = (64, 128, 256) if self.gpu else (4, 16, 16)
        rows, rates = prompts(batch, length), []
        for _ in range(self.args.rounds + 1):
            self.kind.flush(server)
            began = time.perf_counter()
            rates.append(self.kind.generate(server, rows, tokens) / (time.perf_counter() - began))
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
        return server_setup.store(self.args) + "-stock" * (name == "stock")

    def _chunk_bytes(self, name: str) -> int:
        return sum(file.stat().st_size for file in Path(self._store(name)).glob("_chunks/*.blob"))

    def _weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in Path(self.model).glob("*.safetensors"))


def arguments() -> argparse.Namespace:
    parser = server_setup.parser(__doc__, needs_shape=False)
    add = parser.add_argument
    add("server", choices=KINDS)
    add("--steps", default="cold,capture,restore,warm")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--restores", type=int, default=5)
    add("--rounds", type=int, default=5, help="of the throughput measurement")
    add("--no-throughput", action="store_true", help="it takes minutes with a large model")
    add("--step-limit", type=float, default=240, help="seconds for one server")
    add("--limit", type=float, default=420, help="seconds for the whole run")
    add("--json", action="store_true")
    add("flags", nargs="*", help="after --, more flags for the server")
    args = parser.parse_intermixed_args()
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

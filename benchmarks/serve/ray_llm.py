"""`ray.serve.llm` with Ray's own class and with ours: zero replicas to first token, and throughput.

Run it with the server's own Python, such as .tools/vllm/bin/python. On a GPU, give --shape 8b.
That Python needs a release of Ray that fits its vLLM: see docs/ray-llm.md.

Ours runs first, so Ray's class finds warm compile caches. The clock starts when a client sends a
request to Ray's ingress, which is running already. Throughput is that of concurrent streams.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import time
from typing import Any

import aiohttp

from benchmarks.servers import served_model
from benchmarks.servers.kinds import KINDS
from benchmarks.servers.process import ON_GPU, wait_for_an_empty_gpu
from benchmarks.shared import Results, prepare_local_servers, say, wait_for
from tests.ray_llm.configs import RAYS_CLASSES, scheduler_on_cpu
from tests.support.ray_cluster import cluster, deploy

OUR_CLASSES = {
    "vllm": "ray_ckpt.serve.llm.vllm:LLMServer",
    "sglang": "ray_ckpt.serve.llm.sglang:SGLangServer",
}
SCALING = {
    "min_replicas": 0,
    "max_replicas": 1,
    "upscale_delay_s": 0,
    "downscale_delay_s": 5,
    "metrics_interval_s": 0.1,
    "look_back_period_s": 0.5,
}
STREAMS, TOKENS = (64, 256) if ON_GPU else (4, 32)


def as_keywords(flags: list[str]) -> dict[str, Any]:
    """The engine_kwargs for flags that each have one value or none."""
    keywords: dict[str, Any] = {}
    for word in flags:
        if word.startswith("--"):
            name, equals, word = word[2:].partition("=")
            name = name.replace("-", "_")
            keywords[name] = True
            if not equals:
                continue
        if size := re.fullmatch(r"(\d+)([KMG])", word):
            word = str(int(size[1]) << 10 * " KMG".index(size[2]))
        try:
            keywords[name] = json.loads(word)
        except ValueError:
            keywords[name] = word
    return keywords


async def complete(session: aiohttp.ClientSession, prompt: str, tokens: int) -> tuple[float, str]:
    """Stream a completion. Returns when its first token came, and its text if it ran to the end."""
    body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True}
    first = 0.0
    choices = []
    async with session.post("/v1/completions", json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"The answer was {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                first = first or time.perf_counter()
                choices += json.loads(line[5:])["choices"]
    if choices[-1]["finish_reason"] != "length":
        raise RuntimeError(f"The answer to {prompt!r} ended early, so its tokens are not known.")
    return first, "".join(choice["text"] for choice in choices)


async def ask(url: str, prompts: list[str], tokens: int) -> list[tuple[float, str]]:
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        return await asyncio.gather(*(complete(session, prompt, tokens) for prompt in prompts))


class Benchmark:
    def __init__(self, args: argparse.Namespace, model: served_model.ServedModel, url: str) -> None:
        self.args = args
        self.model = model
        self.url = url

    def measure(self, is_ours: bool) -> Results:
        from ray import serve
        from ray.serve.llm import build_openai_app

        ingress = {"autoscaling_config": {"min_replicas": 1}}
        settings = {"llm_configs": [self._config(is_ours)], "ingress_deployment_config": ingress}
        deploy(serve.RunTarget(build_openai_app(settings), name="llm"))
        if is_ours:  # this start captures if it must, and leaves a spare worker
            self._from_zero(0)
        starts = []
        for _ in range(self.args.restores if is_ours else 1):
            starts.append(self._from_zero(self.args.idle if is_ours else 0))
            if is_ours:
                starts[-1] |= self._restore()
            say(f"{'ours' if is_ours else 'Ray'}: {starts[-1]}")
        rates = self._throughput()
        serve.delete("llm")
        return {
            "first_token": statistics.median(start["first_token"] for start in starts),
            "tokens_a_second": statistics.median(rates),
            "starts": starts,
            "rates": rates,
        }

    def _config(self, is_ours: bool) -> dict[str, Any]:
        server = self.args.server
        skipped = (*self.model.kind.admin_flags, *self.model.kind.model_flag, self.model.weights)
        keywords = as_keywords([word for word in self.model.flags if word not in skipped])
        config = {
            "server_cls": (OUR_CLASSES if is_ours else RAYS_CLASSES)[server],
            "model_loading_config": {"model_id": "model", "model_source": self.model.weights},
            "engine_kwargs": keywords,
            "deployment_config": {"autoscaling_config": SCALING},
        }
        if server == "sglang":
            keywords["model_path"] = self.model.weights
        if not ON_GPU and server == "vllm":
            config["accelerator_config"] = {"kind": "cpu"}
        if not ON_GPU and server == "sglang" and not is_ours:
            config["runtime_env"] = scheduler_on_cpu()
        return config

    def _deployment(self) -> tuple[str, int]:
        """The name of the model's deployment, and how many replicas it has."""
        from ray import serve

        deployments = serve.status().applications["llm"].deployments
        (name,) = (name for name in deployments if name.endswith(":model"))
        return name, sum(deployments[name].replica_states.values())

    def _from_zero(self, idle: float) -> Results:
        wait_for(lambda: not self._deployment()[1], "the last replica to stop", every=0.2)
        wait_for_an_empty_gpu()
        time.sleep(idle)
        began = time.perf_counter()
        ((first, text),) = asyncio.run(ask(self.url, ["The capital of France is"], 8))
        return {"first_token": first - began, "text": text}

    def _restore(self) -> Results:
        from ray import serve

        from ray_ckpt.serve.shell import PUBLISHED

        handle = serve.get_deployment_handle(self._deployment()[0], "llm")
        info = getattr(handle, PUBLISHED).remote().result()
        if info["origin"] != "restored":
            raise SystemExit(f"The replica was not restored: {info['reason']}")
        return {"restore": info["timings"]["total"]}

    def _throughput(self) -> list[float]:
        """Rounds count only once the next spare worker has finished its imports."""
        prompts = [f"{number}, {number + 1}, {number + 2}," for number in range(STREAMS)]
        warm_at = time.perf_counter() + self.args.idle
        rates: list[float] = []
        while len(rates) < self.args.rounds:
            began = time.perf_counter()
            asyncio.run(ask(self.url, prompts, TOKENS))
            if began > warm_at:
                rates.append(STREAMS * TOKENS / (time.perf_counter() - began))
        say(f"  tokens a second: {' '.join(f'{rate:.1f}' for rate in rates)}")
        return rates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_model_arguments(parser, needs_shape=False)
    add = parser.add_argument
    add("server", choices=KINDS)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="used without --shape")
    add("--default-kernels", action="store_true", help="the server's own choice, and not Triton's")
    add("--no-spare", action="store_true", help="do not have Ray keep a worker ready")
    add("--idle", type=float, default=20, help="seconds for a spare worker to finish its imports")
    add("--restores", type=int, default=5)
    add("--rounds", type=int, default=5, help="of the throughput measurement")
    add("server_words", nargs="*", metavar="FLAG", help="after --, more flags for the server")


def run(args: argparse.Namespace) -> Results:
    if args.shape and not args.tokenizer:
        raise SystemExit("--shape needs --tokenizer.")
    if min(args.restores, args.rounds) < 1:
        raise SystemExit("--restores and --rounds must be at least 1.")
    prepare_local_servers()
    model = served_model.ServedModel(args.server, args)
    os.environ |= model.env
    env = {name: model.env[name] for name in ("PYTHONPATH", "RAY_CKPT_CACHE_DIR")}
    env["RAY_CKPT_STORE"] = served_model.store(args)
    env["RAY_SERVE_LLM_ROUTER_HTTP_TIMEOUT"] = str(args.step_limit)
    if not args.no_spare:
        env["RAY_preload_python_modules"] = "ray_ckpt.serve.spare_worker"
    # Ray's SGLang class reserves a GPU even on a CPU.
    with cluster(model.folder, env=env, num_gpus=1, log_to_driver=True) as ray:
        benchmark = Benchmark(args, model, ray.url)
        ours = benchmark.measure(is_ours=True)
        try:
            rays = benchmark.measure(is_ours=False)
        except Exception as error:  # our own figures are still worth their time on a GPU
            return {"ours": ours, "failures": [f"Ray's class: {error!r}"]}
    texts = {start["text"] for start in ours["starts"] + rays["starts"]}
    return {
        "model": args.shape.upper() if args.shape else args.model,
        "ours": ours,
        "rays": rays,
        "throughput_kept": ours["tokens_a_second"] / rays["tokens_a_second"],
        "failures": ["the two classes gave different text"] if len(texts) > 1 else [],
    }

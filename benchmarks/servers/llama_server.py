"""llama.cpp's llama-server with a generated model: its restore, its wakes, and swaps with vLLM.

capture  A `ray-ckpt launch` with --mode create.
measure  A normal start, and then restores and wakes, which must give that start's tokens.
swap     It takes turns with vLLM in the gateway, as in `gateway_swap`. Neither stays resident.
"""

import argparse
import json
import shutil
import time
from typing import Any

from benchmarks.gateway import gateway_swap
from benchmarks.report import Report, add_time_limit
from benchmarks.servers import llama_gguf, served_model
from benchmarks.servers.any_command import Command
from benchmarks.servers.kinds import KINDS, prompts
from benchmarks.servers.served_model import SAMPLE_TOKENS, ServedModel
from benchmarks.shared import PROJECT, Results, in_new_process, locked

PORT = 28090
STEPS = ("capture", "measure", "swap")


def complete(server: Any, prompt: list[int], tokens: int, **more: Any) -> Any:
    greedy = {"temperature": 0, "n_predict": tokens, "ignore_eos": True, "cache_prompt": False}
    return server.call("/completion", {"prompt": prompt, **greedy, **more})


def sample(server: Any) -> list[list[list[float]]]:
    """For two prompts, the log-probability and id of each greedy token."""
    answers = [complete(server, row, SAMPLE_TOKENS, n_probs=1) for row in prompts(2, 24)]
    return [
        [[it["logprob"], it["id"]] for it in one["completion_probabilities"]] for one in answers
    ]


def tokens_a_second(server: Any) -> float:
    began = time.perf_counter()
    answer = complete(server, prompts(1, 24)[0], 2 * SAMPLE_TOKENS)
    return float(answer["tokens_predicted"] / (time.perf_counter() - began))


class LlamaServer(Command):
    ranks = 1

    def __init__(self, args: argparse.Namespace) -> None:
        model = args.work.resolve() / f"model-{args.shape}-{args.layers}.gguf"
        with locked(model):
            if not model.exists():
                in_new_process(llama_gguf.write, model, args.shape, args.layers)
        if not (program := shutil.which(args.program)):
            raise SystemExit(f"{args.program} was not found. Give its path with --program.")
        words = [program, "-m", str(model), "--port", str(PORT)]
        first_request = KINDS["vllm"].first_request
        warmup = PROJECT / "examples/launch_warmup.jsonl"
        super().__init__(
            "llama", words, PORT, {}, args, first_request, sample, tokens_a_second, warmup
        )


def swap(llama: LlamaServer, expected: Results, args: argparse.Namespace) -> Results:
    vllm = ServedModel("vllm", args, None, args.vllm_python, args.vllm_pythonpath)
    entries = {
        "vllm": gateway_swap.models_file_entry(vllm) | {"store": served_model.store(args)},
        "llama": {"command": llama.words, "port": PORT, "ready": "/health", "store": llama.store},
    }
    entries["llama"] |= {"env": llama.own_env, "warmup": str(llama.warmup)}
    file = args.work.resolve() / "models-llama.yaml"
    file.write_text(json.dumps({"max_awake": 1, **gateway_swap.WHOLE, "models": entries}))
    vllm.compile_before_capture()
    gateway_swap.build(str(file))
    expected["vllm"] = vllm.reference()["sample"]
    results: Results = {}
    models: Any = {"vllm": vllm, "llama": llama}
    with gateway_swap.serving(str(file), "require", args) as gateway:
        gateway_swap.time_swaps(gateway, models, expected, args, results.update)
    return results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    served_model.add_model_arguments(parser)
    gateway_swap.add_python_arguments(parser)
    add_time_limit(parser)
    parser.set_defaults(one_gpu=None)
    add = parser.add_argument
    add("--program", default="llama-server", help="a build of it with CUDA")
    add("--steps", default=",".join(STEPS))
    add("--runs", type=int, default=5)
    add("--rounds", type=int, default=9, help="of the throughput measurement")
    add("--seconds", type=float, default=10, help="of load on both models at once")
    add("--default-kernels", action="store_true", help="vLLM's own choice, and not Triton's")
    add("server_words", nargs="*", metavar="FLAG", help="after --, more flags for vLLM")


def run(args: argparse.Namespace) -> Results:
    steps = served_model.chosen_steps(args.steps, STEPS)
    llama = LlamaServer(args)
    report = Report(args)
    expected = {}
    with report.guarded():
        if "capture" in steps:
            llama.capture()
        if "measure" in steps:
            measured = llama.measure()
            expected["llama"] = measured.pop("sample")
            report.add(measured)
        if "swap" in steps:
            report.add({"with vLLM": swap(llama, expected, args)})
    return report.results

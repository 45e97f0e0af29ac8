"""Serves a small language model on a local Ray Serve, and scales it from one replica to two.

Run it with `make demo`, or `make demo MODEL=NAME` for a model other than GPT-2. It uses
a GPU if there is one.
"""

import argparse
import asyncio
import json
import logging
import os
import sys
import tempfile
import time
from typing import Any

import ray
from ray import serve

from ray_ckpt import CheckpointMixin, checkpointable

MODEL = "openai-community/gpt2"
PROMPT = "The capital of Italy is Rome. The capital of France is"


@serve.deployment(
    max_ongoing_requests=1,
    autoscaling_config={
        "max_replicas": 2,
        "target_ongoing_requests": 1,
        "upscale_delay_s": 0,
        "look_back_period_s": 1,
        "metrics_interval_s": 0.2,
    },
    logging_config={"log_level": "WARNING"},
)
@checkpointable
class Writer(CheckpointMixin):
    def __init__(self, name: str) -> None:
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        self.drawn = os.urandom(4).hex()  # equal in two replicas only if one is a copy

    def warmup(self) -> None:
        self.generate(PROMPT, 2)

    def canary(self) -> list[int]:
        return self.generate("Hi", 2)

    def generate(self, prompt: str, count: int) -> list[int]:
        tokens = self.tokenizer(prompt, return_tensors="pt").input_ids.to(self.model.device)
        output = self.model.generate(tokens, max_new_tokens=count, do_sample=False)
        return output[0, tokens.shape[1] :].tolist()

    async def report(self, known: list[str]) -> dict[str, Any] | None:
        replica = serve.get_replica_context().replica_id.unique_id
        if replica in known:
            await asyncio.sleep(0.5)  # keeps requests waiting, so that Serve adds a replica
            return None
        tokens, info = self.generate(PROMPT, 8), self.checkpoint_info
        return {
            "replica": replica,
            "origin": info.origin,
            "reason": info.reason,
            "timings": info.timings,
            "drawn": self.drawn,
            "tokens": tokens,
            "answer": self.tokenizer.decode(tokens, skip_special_tokens=True),
        }


def scale_to_two(model: str) -> list[dict[str, Any]]:
    gpus = 0.5 if ray.cluster_resources().get("GPU") else 0
    writer = Writer.options(ray_actor_options={"num_cpus": 0, "num_gpus": gpus})
    serve.start(proxy_location="Disabled")
    print(f"Starting the first replica of {model} ...", file=sys.stderr)
    handle = serve.run(writer.bind(model))
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    first = handle.report.remote([]).result()
    print("Sending more requests than it can take ...", file=sys.stderr)
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        responses = [handle.report.remote([first["replica"]]) for _ in range(3)]
        if reports := [report for response in responses if (report := response.result())]:
            return [first, reports[0]]
    raise TimeoutError("Serve did not add a second replica.")


def show(reports: list[dict[str, Any]]) -> None:
    for number, report in enumerate(reports, 1):
        times = report["timings"]
        if report["origin"] == "restored":
            how = f"restored in {times['total']:.2f} s"
        else:
            cold = times["init"] + times["warmup"]
            how = f"cold start in {cold:.2f} s"
            captured = report["origin"] == "captured"
            how += (
                f", snapshot in {times['total'] - cold:.2f} s"
                if captured
                else f": {report['reason']}"
            )
        print(f"\nReplica {number}: {how}")
        print(f"  drawn in __init__: {report['drawn']}")
        print(f"  {PROMPT}{report['answer']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a language model's name or folder")
    parser.add_argument("--json", action="store_true", help="print the replicas' reports as JSON")
    options = parser.parse_args()
    # A store of its own, so that every run shows a cold start too.
    with tempfile.TemporaryDirectory(prefix="demo-", ignore_cleanup_errors=True) as folder:
        os.environ.update(RAY_CKPT_STORE=f"{folder}/store", RAY_CKPT_CACHE_DIR=f"{folder}/cache")
        ray.init(
            address="local",
            include_dashboard=False,
            log_to_driver=False,
            logging_level="WARNING",
            object_store_memory=200 << 20,
            # Ray makes its folder writable by everyone, so the store must not be inside it.
            _temp_dir=f"{folder}/ray",
        )
        try:
            reports = scale_to_two(options.model)
        finally:
            serve.shutdown()
            ray.shutdown()
    if options.json:
        print(json.dumps(reports))
    else:
        show(reports)


if __name__ == "__main__":
    main()

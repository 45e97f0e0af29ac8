"""A `ray.data.llm` job whose model is a deployment of `ray.serve.llm`, restored from a snapshot.

Deploy examples/ray_llm_vllm.yaml, and then run this on the same cluster.
"""

from typing import Any

import ray
from ray.data.llm import ServeDeploymentProcessorConfig, build_processor
from ray.serve.llm.openai_api_models import CompletionRequest


def to_request(row: dict[str, Any]) -> dict[str, Any]:
    fields = {"model": "chat", "prompt": row["prompt"], "temperature": 0, "max_tokens": 8}
    return {"method": "completions", "dtype": "CompletionRequest", "request_kwargs": fields}


def complete(prompts: list[str]) -> list[dict[str, Any]]:
    config = ServeDeploymentProcessorConfig(
        app_name="llm",
        deployment_name="LLMServer:chat",
        dtype_mapping={"CompletionRequest": CompletionRequest},
    )
    processor = build_processor(
        config, preprocess=to_request, postprocess=lambda row: {"text": row["choices"][0]["text"]}
    )
    rows = ray.data.from_items([{"prompt": prompt} for prompt in prompts])
    completed: list[dict[str, Any]] = processor(rows).take_all()
    return completed


if __name__ == "__main__":
    print(complete(["Once upon a time", "The capital of France is"]))

"""The examples' configurations, changed to serve the tiny model on a CPU."""

import copy
import os
from pathlib import Path

import yaml

from tests.support.ray_cluster import PROJECT

RAYS_CLASSES = {"vllm": None, "sglang": "ray.llm._internal.serve.engines.sglang:SGLangServer"}
ON_CPU = {
    "vllm": {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 1 << 27},
    "sglang": {
        "device": "cpu",
        "attention_backend": "torch_native",
        "grammar_backend": "none",
        "dtype": "float32",
        "max_total_tokens": 4096,
        "sleep_on_idle": True,
    },
}
# Ray's classes bind each worker to cores of its own. SGLang picks them by the number of its GPU.
SHARED_CORES = {
    "vllm": {"VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    "sglang": {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([str(min(os.sched_getaffinity(0)))] * 3)},
}
# With one request at a time, a later request's answer shows that an earlier one has ended.
FOR_CHAT = {
    "vllm": {
        "max_num_seqs": 1,
        "enable_lora": True,
        "enable_prefix_caching": False,
        "override_generation_config": {"repetition_penalty": 1.25},
    },
    "sglang": {"max_running_requests": 1, "disable_radix_cache": True, "trust_remote_code": False},
}
FOR_EMBEDDINGS = {"vllm": {"runner": "pooling"}, "sglang": {"is_embedding": True}}
# `ray-ckpt build` runs on a cluster with this node's real GPUs, which may be none.
WITHOUT_GPU = {"vllm": None, "sglang": {"placement_group_bundles": [{"CPU": 1}]}}
# What a user of the launcher would type for the chat model, after the model's folder.
LAUNCHER_FLAGS = {
    "vllm": "--max-model-len 2048 --dtype float32 --enforce-eager "
    "--kv-cache-memory-bytes 134217728 --max-num-seqs 1 --enable-lora --no-enable-prefix-caching "
    """--override-generation-config '{"repetition_penalty": 1.25}' --served-model-name chat""",
    "sglang": "--context-length 2048 --device cpu --attention-backend torch_native "
    "--grammar-backend none --dtype float32 --max-total-tokens 4096 --sleep-on-idle "
    "--max-running-requests 1 --disable-radix-cache --enable-metrics",
}


def example(kind, model, **engine_kwargs):
    """Returns the example's document, and the one LLMConfig in it."""
    document = yaml.safe_load((PROJECT / f"examples/ray_llm_{kind}.yaml").read_text())
    (config,) = document["applications"][0]["args"]["llm_configs"]
    config["engine_kwargs"] |= ON_CPU[kind] | engine_kwargs
    if kind == "vllm":
        config["model_loading_config"]["model_source"] = str(model)
        config["accelerator_config"] = {"kind": "cpu"}
    else:
        config["engine_kwargs"]["model_path"] = str(model)
    return document, config


def with_rays_class(kind, config):
    """The same config for Ray's own class, with one replica."""
    config = copy.deepcopy(config) | {"deployment_config": {}}
    config["server_cls"] = RAYS_CLASSES[kind]
    if kind == "sglang":
        config["runtime_env"] = scheduler_on_cpu()
    return config


def scheduler_on_cpu():
    folder = Path(__file__).parent / "scheduler_on_cpu"
    return {"env_vars": {"PYTHONPATH": f"{folder}:{PROJECT}"}}

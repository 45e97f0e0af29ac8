"""What the benchmarks need to know about SGLang and about vLLM."""

import os
import random
import re
from typing import Any, ClassVar

from benchmarks.servers.process import ADMIN_KEY, Server

_QUESTION = "The capital of France is"


class SGLang:
    package = "sglang"
    model_flag = ("--model-path",)
    seed = 1  # of its generated model
    admin_flags = (f"--admin-api-key={ADMIN_KEY}",)  # enables its route for new weights
    normal = ("-m", "sglang.launch_server")
    cpu_flags = (
        "--device cpu --attention-backend torch_native --grammar-backend none --dtype float32 "
        "--max-total-tokens 2048 --sleep-on-idle"
    )
    default_kernel_flags = (
        "--cuda-graph-max-bs-decode 64 --cuda-graph-max-bs-prefill 512 --sleep-on-idle"
    )
    # The backends that need no FlashInfer.
    gpu_flags = (
        "--dtype bfloat16 --attention-backend triton --sampling-backend pytorch "
        f"--grammar-backend none {default_kernel_flags}"
    )
    gpu_env: ClassVar = {
        "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
        "SGLANG_ENABLE_JIT_DEEPGEMM": "false",
    }
    small_cache = ("--max-total-tokens", "32768")
    # With these it starts soon, and takes little GPU memory besides its weights.
    small_flags = (
        "--max-total-tokens 8192 --mem-fraction-static 0.97 --context-length 256 "
        "--max-running-requests 64 --cuda-graph-max-bs-decode 4 --cuda-graph-max-bs-prefill 8 "
        "--sampling-backend pytorch"
    )
    small_env: ClassVar[dict[str, str]] = {}
    override_flag = "--json-model-override-args"  # its value replaces fields of config.json
    other_flag = "--max-running-requests=32"  # changes its buffers and CUDA graphs
    first_request = (
        "/generate",
        {"text": _QUESTION, "sampling_params": {"temperature": 0, "max_new_tokens": 1}},
    )

    def start_info(self, server: Server) -> tuple[dict[str, Any], float]:
        """How the server started, and the bytes of its weights if it knows them."""
        info = server.call("/server_info")
        return info["snapshot"], info["internal_states"][0]["memory_usage"]["weight"] * 2**30

    def cache_tokens(self, server: Server) -> int:
        return int(server.call("/server_info")["max_total_num_tokens"])

    def flush(self, server: Server) -> None:
        server.call("/flush_cache?timeout=10")

    def replace_weights(self, server: Server, folder: str) -> None:
        server.call("/update_weights_from_disk", {"model_path": folder})

    def sample(self, server: Server, count: int, tokens: int) -> list[list[list[float]]]:
        """For each of `count` prompts, the log-probability and id of each greedy token."""
        rows = self._generate(server, prompts(count, 24), tokens, return_logprob=True)
        return [[item[:2] for item in row["meta_info"]["output_token_logprobs"]] for row in rows]

    def generate(self, server: Server, rows: list[list[int]], tokens: int) -> int:
        """Returns how many tokens were generated."""
        done = self._generate(server, rows, tokens)
        return sum(row["meta_info"]["completion_tokens"] for row in done)

    def _generate(self, server: Server, rows: list[list[int]], tokens: int, **more: Any) -> Any:
        # Token ids travel as one batch, so that two servers compute exactly the same.
        greedy = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return server.call("/generate", {"input_ids": rows, "sampling_params": greedy, **more})


class VLLM:
    package = "vllm"
    model_flag = ()
    seed = 0
    admin_flags = ()
    normal = ("-m", "vllm.entrypoints.cli.main", "serve")
    cpu_flags = "--dtype float32 --enforce-eager --max-model-len 512 --kv-cache-memory-bytes 128M"
    default_kernel_flags = ""
    # The backends that need neither FlashInfer nor FlashAttention.
    gpu_flags = "--attention-backend TRITON_ATTN"
    gpu_env: ClassVar = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0"}
    small_cache = ("--kv-cache-memory-bytes", "4G")
    # It compiles nothing, so two launches give the same bits. It still decodes with CUDA graphs.
    small_flags = (
        "--kv-cache-memory-bytes 512M --gpu-memory-utilization 0.02 --max-model-len 256 "
        "--max-num-seqs 64 --max-num-batched-tokens 512 --compilation-config "
        '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY","cudagraph_capture_sizes":[1,2,4],'
        '"pass_config":{"fuse_allreduce_rms":false}}'
    )
    small_env: ClassVar = {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    override_flag = "--hf-overrides"
    other_flag = "--max-num-seqs=32"
    first_request = "/v1/completions", {"prompt": _QUESTION, "temperature": 0, "max_tokens": 1}

    def start_info(self, server: Server) -> tuple[dict[str, Any], float]:
        return server.call("/v1/snapshot"), 0

    def cache_tokens(self, server: Server) -> int:
        labels = dict(re.findall(rb'(\w+)="(\d+)"', server.call("/metrics")))
        return int(labels[b"num_gpu_blocks"]) * int(labels[b"block_size"])

    def flush(self, server: Server) -> None:
        """Nothing to do: each request has a random cache salt, so it shares no cached prefix."""

    def replace_weights(self, server: Server, folder: str) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        server.call("/collective_rpc", call)

    def sample(self, server: Server, count: int, tokens: int) -> list[list[list[float]]]:
        samples = []
        for row in prompts(count, 24):  # one by one, since vLLM batches them as they arrive
            answer = self._complete(server, [row], tokens, logprobs=0, return_token_ids=True)
            (choice,) = answer["choices"]
            pairs = zip(choice["logprobs"]["token_logprobs"], choice["token_ids"], strict=True)
            samples.append(list(map(list, pairs)))
        return samples

    def generate(self, server: Server, rows: list[list[int]], tokens: int) -> int:
        return int(self._complete(server, rows, tokens)["usage"]["completion_tokens"])

    def _complete(self, server: Server, rows: list[list[int]], tokens: int, **more: Any) -> Any:
        body = {"prompt": rows, "temperature": 0, "max_tokens": tokens, "ignore_eos": True}
        return server.call("/v1/completions", {**body, "cache_salt": os.urandom(16).hex(), **more})


KINDS = {kind.package: kind for kind in (SGLang(), VLLM())}


def prompts(count: int, length: int, draw: random.Random | None = None) -> list[list[int]]:
    """Random token ids. Without `draw`, every call gives the same."""
    draw = draw or random.Random(0)
    return [[draw.randrange(200, 20000) for _ in range(length)] for _ in range(count)]

"""weights_server.py FRAMEWORK COUNT PORT: serves COUNT matrices of 64 MiB, which are on the GPU.

/result adds up a sample of each matrix, and /rate says how many passes over all of them a second it
makes. A pass allocates and frees its intermediate results. The matrices have the same random BF16
numbers in every run. weights_server.cu is the same in CUDA C.
"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

ROWS, COLUMNS = 4096, 8192
BATCH = 256  # an intermediate result has 4 MiB
RATE_SECONDS = 0.2


class Torch:
    def __init__(self, count: int) -> None:
        import torch

        torch.manual_seed(0)
        options: Any = {"device": "cuda", "dtype": torch.bfloat16}
        self.weights = [
            torch.empty(ROWS, COLUMNS, **options).normal_(0, 0.02) for _ in range(count)
        ]
        self.input = torch.ones(BATCH, ROWS, **options)

    def result(self) -> list[float]:
        return [float(it[::128].sum(dtype=float)) for it in self.weights]

    def one_pass(self) -> float:
        return float(sum((self.input @ it).relu() for it in self.weights).sum())


class CuPy:
    """CuPy computes with the bits of the BF16 numbers, as integers."""

    def __init__(self, count: int) -> None:
        import cupy

        random = cupy.random.default_rng(0)
        drawn = (0.02 * random.standard_normal((ROWS, COLUMNS), "float32") for _ in range(count))
        self.weights = [(it.view("uint32") >> 16).astype("uint16") for it in drawn]
        cupy.get_default_memory_pool().free_all_blocks()

    def result(self) -> list[float]:
        return [float(it[::128].sum()) for it in self.weights]

    def one_pass(self) -> float:
        return float(sum((it >> 1)[:BATCH] for it in self.weights).sum())


class Jax:
    def __init__(self, count: int) -> None:
        import jax

        draw = jax.jit(lambda key: 0.02 * jax.random.normal(key, (ROWS, COLUMNS), "bfloat16"))
        self.weights = [draw(jax.random.key(seed)) for seed in range(count)]
        self.input = jax.numpy.ones((BATCH, ROWS), "bfloat16")
        self.layer = jax.jit(lambda total, input, weight: total + jax.nn.relu(input @ weight))
        self.sample = jax.jit(lambda weight: weight[::128].view("uint16").sum(dtype="uint32"))

    def result(self) -> list[float]:
        return [float(it) for it in list(map(self.sample, self.weights))]

    def one_pass(self) -> float:
        total = self.input[:, :1].repeat(COLUMNS, 1)
        for weight in self.weights:
            total = self.layer(total, self.input, weight)
        return float(total.sum())


def main() -> None:
    model: Any = {"torch": Torch, "cupy": CuPy, "jax": Jax}[sys.argv[1]](int(sys.argv[2]))
    model.result()
    model.one_pass()

    def rate() -> float:
        began = time.perf_counter()
        passes = 0
        while (seconds := time.perf_counter() - began) < RATE_SECONDS:
            model.one_pass()
            passes += 1
        return passes / seconds

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            answer = {"/result": model.result, "/rate": lambda: [rate()]}.get(self.path, list)()
            body = json.dumps(answer).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    HTTPServer(("127.0.0.1", int(sys.argv[3])), Handler).serve_forever()


if __name__ == "__main__":
    main()

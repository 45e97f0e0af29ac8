"""The model that is measured: random weights of any size, and a CUDA graph that reads them all."""

import os
import statistics
import time
from typing import Any

_ROWS, _COLUMNS = 4096, 8192


class Weights:
    def __init__(self, size: int) -> None:
        import torch

        self._torch = torch
        self._gpu = torch.cuda.is_available()
        self._tensor_options: dict[str, Any] = (
            {"device": "cuda", "dtype": torch.bfloat16} if self._gpu else {}
        )
        torch.manual_seed(int.from_bytes(os.urandom(7)))  # only a restore repeats the result
        self._input = torch.randn(8, _ROWS, **self._tensor_options)
        count = max(round(size / (_ROWS * _COLUMNS * self._input.element_size())), 1)
        self._weights = [
            self._draw(torch.empty(_ROWS, _COLUMNS, **self._tensor_options)) for _ in range(count)
        ]
        self._output = self._forward()
        if self._gpu:
            torch.cuda.synchronize()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._output = self._forward()

    def infer(self) -> float:
        if not self._gpu:
            return float(self._forward())
        self._output.zero_()
        self._graph.replay()
        return float(self._output)

    canary = infer

    def inference_seconds(self) -> float:
        seconds = []
        for _ in range(9):
            began = time.perf_counter()
            self.infer()
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds)

    def allocates(self) -> bool:
        """Whether new memory can be allocated, used and freed."""
        fresh = self._torch.ones(32 << 20, **self._tensor_options)
        right = int(fresh.count_nonzero()) == len(fresh)
        del fresh
        self.trim()
        return right and float(self._forward()) == self.infer()

    def trim(self) -> None:
        if self._gpu:
            self._torch.cuda.empty_cache()

    def drop_half(self) -> int:
        """Free half of the weights, and return their bytes. `infer` no longer works then."""
        dropped = sum(self._weights.pop().nbytes for _ in range(len(self._weights) // 2))
        self.trim()
        return int(dropped)

    def _draw(self, weight: Any) -> Any:
        return weight.normal_(0, 0.02)

    def _forward(self) -> Any:
        return sum((self._input @ weight).float().sum() for weight in self._weights)


class RandomBytes(Weights):
    """Weights that cannot be compressed."""

    def _draw(self, weight: Any) -> Any:
        return weight.view(self._torch.uint8).random_(0, 256).view(self._torch.int64)

    def _forward(self) -> Any:
        return sum(weight.sum() for weight in self._weights) % 1_000_003

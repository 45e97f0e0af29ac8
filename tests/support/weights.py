"""Weights as a model is initialised, in each number format."""

import numpy as np


def normal(kind, size, seed=0):
    """`size` bytes drawn from N(0, 0.02). FP8 is scaled to its range, as quantisers do."""
    width = {"bf16": 2, "fp16": 2, "fp8": 1, "fp32": 4}[kind]
    values = np.random.default_rng(seed).standard_normal(size // width, np.float32) * 0.02
    if kind == "bf16":
        return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16).tobytes()
    if kind == "fp8":
        bits = (values * 4000).view(np.uint32)
        magnitude = np.clip((bits >> 20 & 0x7FF).astype(np.int32) - (120 << 3), 0, 126)
        return (bits >> 24 & 0x80 | magnitude).astype(np.uint8).tobytes()
    return values.astype(np.float16 if kind == "fp16" else np.float32).tobytes()

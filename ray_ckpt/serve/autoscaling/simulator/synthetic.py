"""Synthetic traffic: independent arrivals whose rate follows a shape."""

import math
import random
from collections.abc import Callable

from ray_ckpt.serve.autoscaling.simulator.model import Request

# The request rate as a function of time and duration, and its peak.
Shape = tuple[Callable[[float, float], float], float]
SHAPES: dict[str, Shape] = {
    "poisson": (lambda t, end: 12, 12),
    "bursts": (lambda t, end: 30 if t % 120 < 15 else 0, 30),
    "diurnal": (lambda t, end: 20 * (1 - math.cos(2 * math.pi * t / end)), 40),
    "ramp": (lambda t, end: 50 * t / end, 50),
    "sparse": (lambda t, end: 1 / 60, 1 / 60),
}


def generate(shape: str, seconds: float, seed: int = 0, mean_s: float = 0.7) -> list[Request]:
    rate, peak = SHAPES[shape]
    rng = random.Random(seed)
    requests = []
    now = 0.0
    while (now := now + rng.expovariate(peak)) < seconds:
        if rng.random() * peak < rate(now, seconds):
            requests.append(Request(now, rng.expovariate(1 / mean_s)))
    return requests

"""Chooses the part of a long trace to replay. Policies decide ten times a simulated second."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ray_ckpt.serve.autoscaling.simulator.model import Request

WHOLE_S = 6 * 3600  # so much traffic is replayed as it is
PIECES, PIECE_S = 12, 600
# The most that one pause between requests costs, in simulated seconds, on each clock.
_FINE_PAUSE_S, _COARSE_PAUSE_S = 1800, 60


class Sample(NamedTuple):
    requests: Sequence[Request]
    share: float = 1
    until: float = 0
    coarse: bool = False
    rest_s: float = 0  # left out of long pauses, and so of `share`


def choose(requests: Sequence[Request]) -> Sample:
    """Cuts the trace into pieces, ranks them by load, and joins evenly spaced ones."""
    pauses = [after.arrival - before.arrival for before, after in itertools.pairwise(requests)]
    pauses = [min(pause, _FINE_PAUSE_S) for pause in pauses]
    if sum(pauses) <= WHOLE_S:
        return Sample(requests)
    cuts, cost = [0], 0.0
    for at, pause in enumerate(pauses, 1):
        if (cost := cost + min(pause, _COARSE_PAUSE_S)) >= PIECE_S:
            cuts.append(at)
            cost = 0
    pieces = [range(*pair) for pair in itertools.pairwise(cuts)]
    if len(pieces) <= 2 * PIECES:
        return Sample(requests, coarse=True)

    times = [0.0, *itertools.accumulate(pauses)]

    def seconds(piece: range) -> float:
        return times[piece.stop] - times[piece.start]

    pieces.sort(key=lambda piece: sum(requests[at].duration for at in piece) / seconds(piece))
    chosen = [pieces[int((rank + 0.5) * len(pieces) / PIECES)] for rank in range(PIECES)]
    joined: list[Request] = []
    now = 0.0
    for piece in chosen[::2] + chosen[1::2][::-1]:  # up and down again, with no sudden jumps
        shift = now - times[piece.start]
        joined += [Request(times[at] + shift, requests[at].duration) for at in piece]
        now += seconds(piece)
    return Sample(joined, now / times[-1], now, True, requests[-1].arrival - times[-1])

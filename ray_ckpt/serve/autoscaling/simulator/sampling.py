"""Chooses the part of a long trace to replay.

Replaying all of it would be slow, since a policy decides ten times in each simulated second.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ray_ckpt.serve.autoscaling.simulator.model import Request

WHOLE_S = 6 * 3600  # A trace with up to this much traffic is replayed whole.
PIECES, PIECE_S = 12, 600
# The simulator skips through long pauses between requests. One pause takes about as much work as
# this many simulated seconds at most, with the normal clock and with the coarse one.
_FINE_PAUSE_S, _COARSE_PAUSE_S = 1800, 60


class Sample(NamedTuple):
    """The requests to replay.

    `share` is the part of the trace's time that they cover. `until` and `coarse` are passed to
    deployment.simulate.
    """

    requests: Sequence[Request]
    share: float = 1
    until: float = 0
    coarse: bool = False
    rest_s: float = 0  # The seconds that were cut out of long pauses. `share` does not count them.


def choose(requests: Sequence[Request]) -> Sample:
    """Cut a long trace into pieces, rank them by load, and join pieces of evenly spaced ranks."""
    pauses = [after.arrival - before.arrival for before, after in itertools.pairwise(requests)]
    pauses = [min(pause, _FINE_PAUSE_S) for pause in pauses]
    if sum(pauses) <= WHOLE_S:
        return Sample(requests)
    cuts = [0]
    cost = 0.0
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
    # Order the pieces so that the load rises and then falls, with no sudden jumps.
    for piece in chosen[::2] + chosen[1::2][::-1]:
        shift = now - times[piece.start]
        joined += [Request(times[at] + shift, requests[at].duration) for at in piece]
        now += seconds(piece)
    return Sample(joined, now / times[-1], now, True, requests[-1].arrival - times[-1])

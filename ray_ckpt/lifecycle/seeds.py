"""Has the Python processes of an engine agree on which of their seeds came from entropy.

One process may draw a seed and send it to the others, as tensor-parallel ranks do. If only that one
were reseeded, they would fall out of step.
"""

from collections.abc import Callable, Sequence

from ray_ckpt.errors import EngineDied
from ray_ckpt.lifecycle.agent_client import Agent
from ray_ckpt.lifecycle.inside import generators
from ray_ckpt.rpc.peer import Args
from ray_ckpt.threads import Group


def choose_generators(peers: Sequence[Agent]) -> None:
    """Before a dump. Each process then knows which generators to reseed in a copy."""
    seeds = _union(peers, generators.list_seeds)
    known: set[int] = set()
    # One random generator may have produced the seed of another, so ask until nothing is new.
    while not (found := _union(peers, generators.find_random, seeds, known)) <= known:
        known |= found
    _union(peers, generators.choose)


def _union(
    peers: Sequence[Agent], function: Callable[[*Args], set[int] | None], *args: *Args
) -> set[int]:
    results: set[int] = set()

    def call(peer: Agent) -> None:
        try:
            found = peer.call(function, *args)
            results.update(found or ())
        except EngineDied:
            if peer.listens():  # a process that has ended needs no seeds
                raise

    threads = Group("ray-ckpt-call")
    for peer in peers:
        threads.spawn(call, peer)
    threads.join()
    return results

"""Has the Python processes of an engine agree on which of their seeds came from entropy.

One process may draw a seed and send it to the others, as tensor-parallel ranks do. If only that one
were reseeded, they would fall out of step.
"""

from ray_ckpt.lifecycle.inside import generators
from ray_ckpt.lifecycle.tree import Tree


def choose_generators(tree: Tree) -> None:
    """Before a dump. Each process then knows which generators to reseed in a copy."""
    seeds = _union(tree.call_all(generators.list_seeds))
    known: set[int] = set()
    # One random generator may have produced the seed of another, so ask until nothing is new.
    while not (found := _union(tree.call_all(generators.find_random, seeds, known))) <= known:
        known |= found
    tree.call_all(generators.choose)


def _union(sets: list[set[int]]) -> set[int]:
    return set[int]().union(*sets)

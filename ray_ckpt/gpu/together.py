"""Does one step for all ranks or GPUs at the same time."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ray_ckpt.errors import EngineDied
from ray_ckpt.threads import Group

T = TypeVar("T")
R = TypeVar("R")


def together(work: Callable[[T], R], items: Sequence[T], *, collective: bool = False) -> list[R]:
    """Call `work` on a thread for each item, and return the results in the order of the items.

    An error is raised when all the calls have ended. The ranks in a `collective` step would wait
    for ever for one that has died, so there EngineDied is raised at once.
    """
    if len(items) < 2:
        return list(map(work, items))
    threads = Group("ray-ckpt-rank")
    results: dict[int, R] = {}
    errors: list[Exception] = []

    def run(index: int) -> None:
        try:
            results[index] = work(items[index])
        except EngineDied:
            raise
        except Exception as error:
            errors.append(error)

    for index in range(len(items)):
        threads.spawn(run, index)
    if collective:
        threads.wait_for(lambda: len(results) + len(errors) == len(items))
    else:
        threads.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]

"""Decides how much the resident models may keep on a GPU. It is part of the policy.

An awake model has a right to its full size, but its KV cache takes memory only as it fills.
Residents stay in what is left over, and give that up when it is needed. So placement.py decides who
is awake as if residents had only their contexts, and this file then makes the memory really free.
Even those contexts stay until a cache has grown so far that it needs their memory.
"""

from collections.abc import Sequence

import msgspec

from ray_ckpt.gpu.staging import CONTEXT_SIZE
from ray_ckpt.pool.placement import GPU_RESERVE, Placement
from ray_ckpt.pool.state import WITH_CONTEXT, Model, Node

# Residents leave this share of a GPU free, for the activations of the awake models and for their KV
# caches to grow into until the next plan.
_FREE_SHARE = 0.1
_STEP_SHARE = 0.025  # they give up this much more than is needed, so that they do so less often


def by_rights(models: Sequence[Model], node: Node) -> Node:
    """The node as it would be if each model had just the memory that it has a right to."""
    free = dict(node.gpu_free)
    for model in models:
        for gpu in model.gpus:
            free[gpu] += model.allocated - model.on_gpu
    return msgspec.structs.replace(node, gpu_free=free)


def sparing_contexts(
    placement: Placement, sleeper: Model, models: Sequence[Model], node: Node
) -> Placement:
    """Reduce the shortfall by the contexts that may stay until the sleeper's KV cache has grown.

    None may stay if the sleeper is to have the whole GPU, or if freeing one of them later would
    mean stopping its model.
    """
    others = [it for it in models if placement.gpu in it.gpus and it is not sleeper]
    if sleeper.size is None or any(it.must_keep_context for it in others):
        return placement
    leaving = [*placement.victims, *(it for it in others if it.state in WITH_CONTEXT)]
    contexts = sum(it.context + CONTEXT_SIZE for it in leaving)  # each may keep a loader ready
    not_needed_yet = max(sleeper.unbacked - _headroom(node, placement.gpu), 0)
    return placement._replace(shortfall=placement.shortfall - min(contexts, not_needed_yet))


def context_in_the_way(models: Sequence[Model], node: Node, gpu: str) -> Model | None:
    """A model on standby that must give up its context, since the awake models need the memory.

    That is so once little is free, if their full sizes would not leave room for a loader.
    """
    is_overbooked = by_rights(models, node).gpu_free[gpu] < CONTEXT_SIZE
    if not is_overbooked or missing_bytes(node, gpu, 0) <= 0:
        return None
    on_standby = (it for it in models if it.state == "standby" and gpu in it.gpus)
    can_sleep_deeper = [it for it in on_standby if not it.must_keep_context]
    return min(can_sleep_deeper, key=_order_of_shrinking, default=None)


def needed_to_wake(model: Model, models: Sequence[Model], node: Node, gpu: str) -> int:
    """The bytes that must be really free, besides the share that always is."""
    if model.size is None or (model.state == "stopped" and not model.has_snapshot):
        return node.gpu_capacity[gpu]  # a server that starts cold measures the free memory
    if model.state == "stopped":  # no resident can shrink during a start, while caches grow
        awake = (it for it in models if it.state == "awake" and gpu in it.gpus)
        return model.size + sum(it.unbacked for it in awake)
    return model.size - model.unbacked - model.allocated


def missing_bytes(node: Node, gpu: str, needed: int) -> int:
    """How many bytes must be freed before `needed` bytes fit beside the share that stays free."""
    return needed + _headroom(node, gpu) - node.gpu_free[gpu]


def to_shrink(
    models: Sequence[Model], node: Node, gpu: str, needed: int, besides: Model | None = None
) -> list[tuple[Model, int]]:
    """The residents that must give up memory so that `needed` bytes fit, and what each may keep.

    The list is empty if they fit, or if there is no resident left.
    """
    missing = missing_bytes(node, gpu, needed)
    others = [
        it for it in models if it.state == "resident" and gpu in it.gpus and it is not besides
    ]
    others.sort(key=_order_of_shrinking)
    if missing <= 0 or not others:
        return []
    if others[0].target:
        return [(others[0], others[0].resident)]  # wait for it, and then measure again
    if not _has_weights(others[0]):
        return [(others[0], 0)]
    step = int(_STEP_SHARE * node.gpu_capacity[gpu])
    found = []
    for model in filter(_has_weights, others):
        if missing > 0:
            keeps = max(model.resident - missing - step, model.resident_cache)
            found.append((model, keeps))
            missing -= model.resident - keeps
    return found


def _headroom(node: Node, gpu: str) -> int:
    return max(int(_FREE_SHARE * node.gpu_capacity[gpu]), GPU_RESERVE)


def _has_weights(resident: Model) -> bool:
    return resident.resident > resident.resident_cache


def _order_of_shrinking(model: Model) -> tuple[bool, bool, bool, float]:
    """A sleeper that is changing its state comes first, so that no other is chosen meanwhile.

    Weights go before any KV cache, since they are in RAM already and need not be copied there.
    """
    is_waited_for = model.waiting_since is not None
    return not model.target, not _has_weights(model), is_waited_for, model.last_used

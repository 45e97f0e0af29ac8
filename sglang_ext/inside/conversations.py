"""Keeps the slots that SGLang's prefix cache and its running requests use, through a sleep.

Written against SGLang 0.5.17 and 1.0.1. We know the slots only of the classes that are named here,
and not of their subclasses, which may index their buffers otherwise. Other buffers are kept whole.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy

from ray_ckpt.workloads.server.inside import kv_cache, step_pauser
from ray_ckpt.workloads.server.inside.paged_cache import Mask, PagedCache
from ray_ckpt.workloads.server.inside.step_pauser import SleepOrder
from sglang_ext.inside import cache_pools, private

# These hand out the first entries of their list `free_pages`, and only in these methods.
_PLAIN_ALLOCATORS = ("TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator")
_ALLOCATING_METHODS = ("alloc", "alloc_extend", "alloc_decode")
_TOKEN_BUFFERS = {"MHATokenToKVPool": ("k_buffer", "v_buffer"), "MLATokenToKVPool": ("kv_buffer",)}
_LOOK_AHEAD = 256  # slots that get memory before they are needed, so that few steps ask for any


class _Slots:
    """One allocator, and the cache that its slots lie in."""

    def __init__(self, allocator: Any, cache: PagedCache, free_list: str) -> None:
        self.allocator = allocator
        self.cache = cache
        self._free_list = free_list

    def used(self) -> Mask:
        used = numpy.ones(self.cache.slots, dtype=bool)
        used[getattr(self.allocator, self._free_list).cpu().numpy()] = False
        return used


class _LazyTokens:
    """Gives the slots of a plain allocator memory as it hands them out.

    Their numbers are on the GPU, and reading them would stall each step. So we put the free slots
    in a known order, and count how many have left the list. A slot that is freed later has memory.
    """

    def __init__(self, tokens: _Slots) -> None:
        self._allocator = allocator = tokens.allocator
        self._cache = tokens.cache
        self._expect(numpy.arange(0))
        for name in _ALLOCATING_METHODS:
            setattr(allocator, name, functools.partial(self._allocate, getattr(allocator, name)))
        allocator.clear = functools.partial(self._clear, allocator.clear)

    def release(self, used: Mask) -> None:
        self._expect(numpy.flatnonzero(~used))
        self._allocator.free_pages = private.like(self._allocator.free_pages, self._order)
        self._cache.release(used)

    def _expect(self, order: Any) -> None:
        self._order = order
        self._taken = self._backed = 0

    def _allocate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = len(self._allocator.free_pages)
        slots = original(*args, **kwargs)
        self._taken += before - len(self._allocator.free_pages)
        if self._backed < min(self._taken, len(self._order)):
            end = self._taken + _LOOK_AHEAD // self._allocator.page_size
            self._cache.require(self._order[self._backed : end].tolist())
            self._backed = end
        return slots

    def _clear(self, original: Callable[[], None]) -> None:
        original()
        self._expect(numpy.arange(1, self._cache.slots))


class _Conversations:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        allocator = scheduler.token_to_kv_pool_allocator
        self._tokens = list(_token_slots(allocator))
        self._all = [*self._tokens, *_state_slots(scheduler.req_to_token_pool)]
        self._can_be_lazy = [it.allocator for it in self._tokens] == [allocator]
        self._lazy: _LazyTokens | None = None

    def set_aside(self, order: SleepOrder) -> None:
        scheduler = self._scheduler
        in_slots = {address for it in self._all for address, _ in it.cache.buffers}
        others = [it for it in cache_pools.tensors(scheduler) if it.data_ptr() not in in_slots]
        limit = order["limit"] // order["ranks"]
        scratch = [] if order["at_once"] else cache_pools.scratch(scheduler)
        whole = sum(it.nbytes for it in others) - sum(it.nbytes for it in scratch)
        if whole < limit:
            used = self._trim(limit - whole, order["at_once"])
            discarded = scratch
        elif order["at_once"]:
            raise step_pauser.too_much_running(whole)
        else:
            private.flush_prefix_cache(scheduler)
            used = [it.used() for it in self._all]
            discarded = others
        step_pauser.discard(discarded, order)
        if order["is_lazy"] and self._can_be_lazy and self._tokens[0].cache.is_on_gpu:
            self._lazy = self._lazy or _LazyTokens(self._tokens[0])
            self._lazy.release(used[0])
        for slots, mask in zip(self._all, used, strict=True):
            kv_cache.drop_unused(slots.cache, mask)

    def _trim(self, limit: int, has_requests: bool) -> list[Mask]:
        """Have SGLang drop its oldest prefixes until the rest fits. Returns the slots in use."""
        tree = self._scheduler.tree_cache
        page_size = self._scheduler.token_to_kv_pool_allocator.page_size
        while True:
            used = [it.used() for it in self._all]
            size = sum(it.cache.cost().of(mask) for it, mask in zip(self._all, used, strict=True))
            if size <= limit:
                return used
            evictable = _evictable_tokens(tree)
            tokens = int(used[0].sum()) * page_size if self._tokens else evictable
            must_stay = size * (tokens - evictable) // max(tokens, 1) if evictable else size
            if has_requests and must_stay > limit:
                raise step_pauser.too_much_running(must_stay)
            if evictable:
                private.evict_oldest(tree, tokens * (size - limit) // size + 1)
            if _evictable_tokens(tree) >= evictable:
                return [it.used() for it in self._all]


@functools.cache
def _of(scheduler: Any) -> _Conversations:
    return _Conversations(scheduler)


def set_aside(scheduler: Any, order: SleepOrder) -> None:
    """Drop what is past the limit, and declare the free slots unused. The GPU must be idle."""
    _of(scheduler).set_aside(order)


def _evictable_tokens(tree: Any) -> int:
    """Each kind of prefix cache answers one of these two."""
    with suppress(NotImplementedError):
        return int(tree.full_evictable_size() or tree.evictable_size())
    return 0


def _token_slots(allocator: Any) -> Iterator[_Slots]:
    """A model with sliding windows has two allocators, of which the first is for full attention."""
    pool = allocator.get_kvcache()
    if type(allocator).__name__ == "SWATokenToKVPoolAllocator" and _is(pool, "SWAKVPool"):
        pairs = [
            (allocator.full_attn_allocator, pool.full_kv_pool),
            (allocator.swa_attn_allocator, pool.swa_kv_pool),
        ]
    else:
        pairs = [(allocator, pool.full_kv_pool if _is(pool, "HybridLinearKVPool") else pool)]
    for allocator, pool in pairs:
        if type(allocator).__name__ not in _PLAIN_ALLOCATORS or allocator.need_sort:
            return
        cache = PagedCache(allocator.size // allocator.page_size + 1)
        rows = (cache.slots, cache.slots * allocator.page_size)
        is_plain = not getattr(pool, "post_capture_active", False)
        for field in _TOKEN_BUFFERS.get(type(pool).__name__, ()) if is_plain else ():
            for tensor in getattr(pool, field) or ():
                if tensor.is_contiguous() and tensor.shape[0] in rows:
                    cache.add(tensor, [(tensor, 0)])
        if not cache.buffers:
            return
        yield _Slots(allocator, cache, "free_pages")


def _state_slots(requests: Any) -> Iterator[_Slots]:
    """The recurrent states of linear attention and Mamba."""
    allocator = getattr(requests, "mamba_allocator", None)
    if _is(allocator, "MambaSlotAllocator") and _is(requests.mamba_pool, "MambaPool"):
        assert allocator is not None
        cache = PagedCache(allocator.size + 1)
        states = requests.mamba_pool.mamba_cache
        for tensor in [*states.conv, states.temporal]:
            if tensor.is_contiguous() and tensor.shape[1:2] == (cache.slots,):
                cache.add(tensor, [(tensor, 1)])
        yield _Slots(allocator, cache, "free_slots")


def _is(value: Any, class_name: str) -> bool:
    return type(value).__name__ == class_name

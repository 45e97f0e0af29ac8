"""Run by SGLang's Python: its allocators hand out only slots that have been given memory."""

import random

import numpy
import torch
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator, TokenToKVPoolAllocator

from sglang_ext.inside import conversations

PAGES = 3000


class Cache:
    slots = PAGES + 1

    def release(self, used):
        self.backed = set(numpy.flatnonzero(used).tolist())

    def require(self, slots):
        self.backed.update(slots)


for page in (1, 4):
    settings = {"dtype": torch.float32, "device": "cpu", "kvcache": None, "need_sort": False}
    if page == 1:
        allocator = TokenToKVPoolAllocator(PAGES, **settings)
    else:
        allocator = PagedTokenToKVPoolAllocator(PAGES * page, page, **settings)
    slots = conversations._Slots(allocator, cache := Cache(), "free_pages")
    lazy = conversations._LazyTokens(slots)
    lazy.release(slots.used())
    draw, held, fewest = random.Random(page), [], PAGES
    for _ in range(5000):
        step = draw.choices(["alloc", "free", "sleep", "flush"], [50, 45, 4, 1])[0]
        if step == "alloc" and (taken := allocator.alloc(page * draw.randint(1, 90))) is not None:
            assert set((taken // page).tolist()) <= cache.backed
            held.append(taken)
        elif step == "free" and held:
            allocator.free(held.pop(draw.randrange(len(held))))
        elif step == "sleep":
            lazy.release(slots.used())
            assert allocator.available_size() + sum(map(len, held)) == PAGES * page
            fewest = min(fewest, len(cache.backed))
        elif step == "flush":
            allocator.clear()
            held = []
    assert fewest < PAGES // 10

"""Which bytes of a KV cache belong to which slots, for the layouts that the servers use."""

import numpy
import pytest
import torch

from ray_ckpt.workloads.server.inside.paged_cache import PagedCache

SLOTS = 3000  # three in each group


def tokens(raw):
    return [(raw.view(SLOTS, 2, 8), 0)]


def keys_then_values(raw):
    return [(raw.view(2, SLOTS, 8), 1)]


def split_blocks(raw):
    return [(raw.view(2, 4 * SLOTS, 2).permute(1, 0, 2), 0)]


def states_in_padded_pages(raw):
    pages = raw.view(SLOTS, 16)
    return [(pages[:, :3], 0), (pages[:, 3:10], 0), (pages.view(SLOTS, 2, 8).transpose(0, 1), 1)]


def layers_of_two_sizes(raw):
    return [(raw[: 4 * SLOTS].view(SLOTS, 4), 0), (raw[4 * SLOTS :].view(SLOTS, 12), 0)]


@pytest.mark.parametrize(
    "layout", [tokens, keys_then_values, split_blocks, states_in_padded_pages, layers_of_two_sizes]
)
def test_clearing_the_unused_ranges_spares_exactly_the_groups_in_use(layout):
    raw = torch.ones(16 * SLOTS, dtype=torch.float32)
    cache = PagedCache(SLOTS)
    assert cache.add(raw, layout(raw))
    used = numpy.zeros(SLOTS, dtype=bool)
    used[[3, 4, 5, 1000, SLOTS - 1]] = True
    for address, size in cache.unused_ranges(used):
        raw.view(torch.uint8)[address - raw.data_ptr() :][:size] = 0
    for view, dimension in layout(raw):
        by_slot = view.movedim(dimension, 0).reshape(SLOTS, -1)
        assert by_slot.all(1).nonzero().flatten().tolist()[:6] == [0, 1, 2, 3, 4, 5]
        assert by_slot[used].all()
        assert by_slot.any(1).sum() <= 12 + 5  # a gap may reach into a neighbour
    assert cache.cost().of(used) == 12 * 16 * 4


@pytest.mark.parametrize(
    "layout",
    [
        lambda raw: [(raw[: 8 * SLOTS].view(SLOTS, 8), 0)],  # no view has the second half
        lambda raw: [(raw.view(16, SLOTS), 0)],
        lambda raw: [(raw.as_strided((SLOTS, 4, 4), (8, 4, 3)), 0)],  # its slots overlap
    ],
)
def test_a_buffer_whose_layout_is_not_clear_is_refused(layout):
    raw = torch.ones(16 * SLOTS)
    cache = PagedCache(SLOTS)
    assert not cache.add(raw, layout(raw))
    assert cache.unused_ranges(numpy.zeros(SLOTS, dtype=bool)) == []

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_ckpt.errors import RestoreFailed
from ray_ckpt.gpu import devices, layout, staging
from ray_ckpt.snapshot.chunks import CHUNK
from tests.support.cuda import EIGHT_GPUS, EIGHT_OTHER_GPUS, Simulated

uuid = Simulated.uuid


def seeing(selection):
    return devices.Devices({**os.environ, "CUDA_VISIBLE_DEVICES": selection})


def test_cuda_visible_devices_is_read_as_cuda_reads_it(simulated):
    simulated.equip(gpus=(0x11, 0x12, 0x23))
    for selection, gpus in {
        "2,0": [0x23, 0x11],
        " 1, 2": [0x12, 0x23],
        "1,7,0": [0x12],
        f"{uuid(0x12)},GPU-2": [0x12, 0x23],
        "GPU-1": [],
        "-1": [],
        "0,0": [],
        "²": [],
        "MIG-1111": [],
    }.items():
        assert seeing(selection).uuids == [uuid(gpu) for gpu in gpus], selection


def test_facts_name_the_driver_and_model_but_not_which_gpu(simulated):
    simulated.equip(gpus=(1, 2))
    first, second = ({**os.environ, "CUDA_VISIBLE_DEVICES": index} for index in "01")
    expected = {"NVIDIA driver": "580.1.2", "GPU model": "Simulated GPU", "GPU count": "1 of 2"}
    assert devices.facts(first) == devices.facts(second) == expected
    assert devices.facts(first | {"CUDA_VISIBLE_DEVICES": ""}) == {}
    (simulated.folder / "host").unlink()  # the library is there, the kernel's driver is not
    assert (devices.facts(first), devices.preload(first)) == ({}, [])


def test_facts_name_the_links_between_several_gpus_and_nvml_is_asked_once(simulated):
    simulated.equip(gpus=EIGHT_GPUS, links="bridges")
    for selection, links in {
        "0,1": "NVLink",
        "7,6": "NVLink",
        "1,2": "PCIe NODE",
        "3,4": "PCIe SYS without peer access",
        "0,1,2": "NVLink: 0-1; PCIe NODE: 0-2 1-2",
    }.items():
        assert seeing(selection).facts()["GPU links"] == links
    here = devices.facts(os.environ)
    with simulated.behaving("no-topology"):
        assert devices.facts(os.environ) == here
        assert seeing("2,3").facts()["GPU links"] == "PCIe without peer access"
    simulated.equip(gpus=EIGHT_OTHER_GPUS, links="bridges")
    assert devices.facts(os.environ) == here


def test_pairs_are_a_whole_permutation_that_moves_as_little_as_it_can(simulated):
    simulated.equip(gpus=(1, 2, 3, 4))
    old = seeing("0")
    assert old.pairs(old.uuids, old.hidden) == []
    moves = {uuid(1): uuid(4), uuid(4): uuid(1), uuid(2): uuid(2), uuid(3): uuid(3)}
    assert dict(seeing("3").pairs(old.uuids, old.hidden)) == moves
    simulated.equip(gpus=(1, 2))
    with pytest.raises(RestoreFailed, match="1 of 4 GPUs"):
        seeing("0").pairs(old.uuids, old.hidden)


@given(st.lists(st.lists(st.booleans(), min_size=1)), st.integers(1, 9))
def test_shards_hold_each_stored_chunk_once_and_in_order(allocations, per_shard):
    places = [(index << 40, len(chunks) * CHUNK) for index, chunks in enumerate(allocations)]
    stored = bytes(flag for chunks in allocations for flag in chunks)
    addresses = [at for start, size in places for at in range(start, start + size, CHUNK)]
    shards = [
        [at for start, size in shard for at in range(start, start + size, CHUNK)]
        for shard in layout.cut(layout.runs(places, stored), per_shard * CHUNK)
    ]
    expected = [at for at, flag in zip(addresses, stored, strict=True) if flag]
    assert shards == [expected[at : at + per_shard] for at in range(0, len(expected), per_shard)]
    sums = b"".join(at.to_bytes(8) for at in addresses)
    assert layout.sums_of_stored(sums, stored) == b"".join(at.to_bytes(8) for at in expected)


def test_a_neighbours_memory_is_not_counted_as_ours():
    gib = 1 << 30
    most = gib + staging.CONTEXT_SIZE
    assert staging.needed_back([0, 0], [0, gib], staged=gib - 5, used=[1]) == {1: gib}
    assert staging.needed_back([0], [40 * gib], staged=gib, used=[0]) == {0: most}
    assert staging.needed_back([40 * gib], [0], staged=gib, used=[0]) == {0: gib}

"""A Ray Data job on nodes that come and go."""

import os

import numpy
import pytest
import ray

from examples.batch_embeddings import MODEL, Embed
from ray_ckpt import CheckpointMixin, checkpointable
from tests.support import ray_nodes
from tests.support.snapshots import SECRET

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(900)]
BLOCKS = 24


class Traced(Embed, CheckpointMixin):
    """The example's class without its decorator. Each row says which worker made it."""

    def __init__(self, name):
        super().__init__(name)
        self.token = os.urandom(8).hex()

    def __call__(self, batch):
        node = ray.get_runtime_context().get_node_id()
        facts = {"node": node, "origin": self.checkpoint_info.origin, "token": self.token}
        size = len(batch["text"])
        return super().__call__(batch) | {name: [value] * size for name, value in facts.items()}


def job(cls):
    texts = [{"id": n, "text": f"Ticket {n} is about " + "tax " * (n % 90)} for n in range(1536)]
    return ray.data.from_items(texts, override_num_blocks=BLOCKS).map_batches(
        cls,
        fn_constructor_args=[MODEL],
        batch_size=None,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=0,
        resources={"model": 1},
    )


def test_a_job_that_loses_its_node_halfway_goes_on_with_restored_workers(bucket, tmp_path):
    with ray_nodes.cluster(tmp_path, {"RAY_CKPT_KEY": SECRET}) as nodes:
        first = nodes.add(model=2)
        expected = {row["id"]: row for row in job(Traced).take_all()}
        assert {row["origin"] for row in expected.values()} == {"cold"}

        rows = []
        second = None
        for bundle in job(checkpointable(Traced)).iter_internal_ref_bundles():
            for block in ray.get(bundle.block_refs):
                rows += ray.data.block.BlockAccessor.for_block(block).iter_rows(True)
            if not second and len(rows) >= len(expected) / 2:
                nodes.kill(first)
                second = nodes.add(model=2)

    assert sorted(row["id"] for row in rows) == sorted(expected)
    for row in rows:
        assert row["text"] == expected[row["id"]]["text"]
        assert numpy.array_equal(row["embedding"], expected[row["id"]]["embedding"])
    assert len({row["token"] for row in rows}) == 1, "the model was loaded once"
    assert {row["origin"] for row in rows if row["node"] == second} == {"restored"}
    assert "captured" in {row["origin"] for row in rows if row["node"] == first}

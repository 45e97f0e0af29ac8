"""@checkpointable on the classes that Ray Data runs."""

import numpy
import pyarrow
import pytest
import ray

from ray_ckpt import checkpointable
from tests.serve import actors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
long = pytest.mark.long


def pool(size=1, **options):
    return ray.data.ActorPoolStrategy(size=size, **options)


def numbers():
    return ray.data.from_arrow([pyarrow.table({"id": range(at, at + 4)}) for at in (0, 4, 8)])


def check_tripled(dataset):
    rows = dataset.take_all()
    assert sorted(row["id"] for row in rows) == list(range(0, 36, 3))
    assert {row["origin"] for row in rows} <= {"captured", "restored"}


@pytest.mark.parametrize(
    ("call", "cls", "options"),
    [
        ("map_batches", actors.ScaleInParts, {}),
        pytest.param("map_batches", actors.ScaleAsync, {}, marks=long),
        pytest.param(
            "map_batches", actors.Scale, {"enable_true_multi_threading": True}, marks=long
        ),
        pytest.param("map", actors.ScaleRow, {}, marks=long),
    ],
)
def test_each_kind_of_class_runs_in_an_engine(call, cls, options):
    transform = getattr(numbers(), call)
    compute = pool(**options)
    check_tripled(
        transform(checkpointable(cls), fn_constructor_args=[3], compute=compute, max_concurrency=2)
    )


@long
def test_groups_filters_and_expressions():
    from ray.data.datatype import DataType
    from ray.data.expressions import col, udf

    scale = checkpointable(actors.Scale)
    check_tripled(
        numbers().groupby("id").map_groups(scale, fn_constructor_args=[3], compute=pool())
    )

    @checkpointable
    class IsOdd(actors.Base):
        def __call__(self, row):
            return row["id"] % 2 and self.checkpoint_info.origin != "cold"

    assert numbers().filter(IsOdd, compute=pool()).count() == 6

    @checkpointable
    class Twice(actors.Base):
        def __call__(self, row):
            return [{"origin": self.checkpoint_info.origin}] * 2

    assert numbers().flat_map(Twice, compute=pool()).take_all()[23]["origin"] == "captured"

    @udf(return_dtype=DataType.string())
    @checkpointable
    class Origin(actors.Base):
        def __call__(self, ids):
            return pyarrow.array([self.checkpoint_info.origin] * len(ids))

    rows = numbers().with_column("origin", Origin()(col("id"))).take_all()
    assert {row["origin"] for row in rows} <= {"captured", "restored"}


@long
@pytest.mark.parametrize("batch_format", ["numpy", "pyarrow", "pandas"])
def test_large_batches_of_each_format_give_the_undecorated_rows(batch_format):
    def run(cls):
        dataset = ray.data.range(96, override_num_blocks=4).map_batches(
            lambda batch: {**batch, "data": batch["id"][:, None] + numpy.arange(20_000.0)}
        )
        dataset.context.set_config("label", batch_format)
        # These batches are slices of a block, and some are joined from two blocks.
        mapped = dataset.map_batches(cls, batch_size=10, batch_format=batch_format, compute=pool())
        return sorted(mapped.take_all(), key=lambda row: row["id"])

    plain, decorated = run(actors.Formats), run(checkpointable(actors.Formats))
    assert len(plain) == 96
    for theirs, ours in zip(plain, decorated, strict=True):
        assert ours["origin"] != "cold"
        assert ours["label"] == theirs["label"] == batch_format
        assert numpy.array_equal(ours["data"], theirs["data"])


@long
def test_an_exception_keeps_its_type():
    dataset = numbers()
    dataset.context.raise_original_map_exception = True
    cls = checkpointable(actors.Formats)
    with pytest.raises(actors.Refused):
        dataset.map_batches(cls, fn_kwargs={"fail": True}, compute=pool()).take_all()


@long
def test_a_reference_among_the_constructors_arguments_still_works():
    @checkpointable
    class Fetches(actors.Scale):
        def __init__(self, factor):
            super().__init__(ray.get(factor))

    mapped = numbers().map_batches(Fetches, fn_constructor_args=[ray.put(3)], compute=pool())
    assert max(mapped.take_all(), key=lambda row: row["id"]) == {"id": 33, "origin": "cold"}

"""A canary's result is compared by value."""

import dataclasses
import threading

import numpy
import pytest
import torch

from ray_ckpt.errors import NotCapturable
from ray_ckpt.workloads.python.inside.equality import digest


@dataclasses.dataclass
class Output:
    logits: object


def test_equal_values_of_another_layout_are_equal():
    array, text = numpy.arange(6.0).reshape(2, 3), "text" * 9
    tensor = torch.tensor(array, dtype=torch.bfloat16)
    for one, other in [
        (array, numpy.asfortranarray(array)),
        (tensor, tensor.T.contiguous().T),
        (tensor[1], tensor[1].clone().requires_grad_()),
        (Output(tensor), Output(tensor.clone())),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([text, text], [text, "".join(text)]),
        (float("nan"), float("nan")),
        (numpy.array([text], object), numpy.array(["".join(text)], object)),
    ]:
        assert digest(one) == digest(other)


def test_different_values_differ():
    long = torch.zeros(10_000)
    changed = long.clone()
    changed[5_000] = 1e-30
    values = [None, 0, 0.0, "0", b"0", [0], [[0]], ["a", "b"], ["ab"], {0: 1}, {1: 0}, long]
    values += [changed, long.view(100, 100), long.int(), long.numpy(), changed.numpy()]
    values += [Output(long), Output(changed), torch.tensor(1), torch.empty(0), numpy.float32(1)]
    assert len({digest(value) for value in values}) == len(values)


def test_what_has_no_value_is_refused():
    with pytest.raises(NotCapturable, match="canary"):
        digest(threading.Lock())

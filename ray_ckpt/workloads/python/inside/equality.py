"""A digest that is equal for equal results of a canary.

Equal values can have different pickles, which depend on addresses, shared objects, the order of
sets and the layout of tensors.
"""

import hashlib
import sys
import types
from collections.abc import Iterable, Mapping, Set
from typing import Any

from ray_ckpt.errors import NotCapturable

_ATOMS = (type(None), bool, float, complex, str)


def digest(value: object) -> str:
    try:
        return _digest(value).hex()
    except Exception as error:
        raise NotCapturable(
            f"The result of canary() cannot be compared ({type(error).__name__}: {error}). "
            "Return numbers, text, arrays or tensors, alone or in lists and dicts."
        ) from error


def _digest(value: Any) -> bytes:
    total = hashlib.sha256(type(value).__qualname__.encode())
    for part in _parts(value):
        total.update(hashlib.sha256(part).digest())
    return total.digest()


def _parts(value: Any) -> Iterable[Any]:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if type(value) in _ATOMS:
        return [ascii(value).encode()]
    if type(value) is int:
        return [hex(value).encode()]
    if isinstance(value, bytes | bytearray | memoryview):
        return [bytes(value)]
    if torch and isinstance(value, torch.Tensor):
        return [f"{value.dtype}{tuple(value.shape)}".encode(), _tensor_bytes(torch, value)]
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        data = _digest(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return [f"{value.dtype}{value.shape}".encode(), data]
    if isinstance(value, Mapping):
        return sorted(_digest(item) for item in value.items())
    if isinstance(value, Set):
        return sorted(map(_digest, value))
    if isinstance(value, list | tuple | types.GeneratorType):
        return map(_digest, value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return [value.__qualname__.encode()]
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced.encode()]
    return map(_digest, [*reduced[:3], *(list(items or ()) for items in reduced[3:5])])


def _tensor_bytes(torch: Any, tensor: Any) -> bytes:
    import ctypes

    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = tensor.clone(memory_format=torch.contiguous_format).resolve_conj().resolve_neg()
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())

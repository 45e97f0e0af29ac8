"""Stand-ins for objects that cannot be pickled, or whose pickles differ from run to run.

Types are matched by name, so that none of these libraries is imported here.
"""

import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

# Attributes that are left out: Starlette and FastAPI derive them, some only on the first request.
_WEB_DERIVED = frozenset(
    {
        *("middleware_stack", "openapi_schema", "unique_id", "dependant", "body_field"),
        *("response_field", "response_fields", "secure_cloned_response_field"),
        *("stream_item_field", "path_regex"),
    }
)


def is_remote(value: object) -> bool:
    """Whether this is a reference to something whose content lives in another process."""
    kind = type(value)
    names = ("ObjectRef", "ObjectRefGenerator", "ActorHandle")
    return kind.__name__ in names and kind.__module__.partition(".")[0] == "ray"


def parts_of(value: Any) -> list[Any] | None:
    """Return the values to encode in place of `value`, or None if its pickle will do."""
    for module, name in _SINGLETONS:
        if value is getattr(sys.modules.get(module), name, None):
            return [module, name.strip("_")]
    for kind in type(value).__mro__:
        name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        if name in _STAND_INS:
            return [type(value), *_STAND_INS[name](value)]
    return None


def _array(array: Any) -> list[Any]:
    if array.dtype.hasobject or array.dtype.kind == "T" or array.dtype.names:
        content = array.tolist()
    else:
        content = hashlib.sha256(array.tobytes()).digest()
    return [str(array.dtype), array.shape, content, getattr(array, "__dict__", None)]


def _tensor(tensor: Any) -> list[Any]:
    facts = [str(tensor.dtype), tuple(tensor.shape), str(tensor.layout), str(tensor.device)]
    content = None
    if not tensor.is_meta:
        dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg()
        flat = dense.new_empty(dense.numel()).copy_(dense.reshape(-1))
        content = hashlib.sha256(flat.view(sys.modules["torch"].uint8).numpy()).digest()
    return [*facts, tensor.requires_grad, content, vars(tensor)]


def _web(part: Any) -> list[Any]:
    members = vars(part)
    derived = _WEB_DERIVED | ({"app"} if "endpoint" in members else set())
    return sorted(item for item in members.items() if item[0] not in derived and item[0][0] != "_")


def _module(module: Any) -> list[Any]:
    members = sorted(item for item in vars(module).items() if not item[0].startswith("__"))
    return [module.__name__, members]


def _nothing(_: Any) -> list[Any]:
    return []


# Each process has its own of these, so only their names count. A global random generator gets into
# a pickle through its bound methods, as after `from random import choice`.
_SINGLETONS = [
    (os.__name__, "environ"),
    ("random", "_inst"),
    ("numpy.random.mtrand", "_rand"),
    *(("sys", name) for name in ("stdout", "stderr", "__stdout__", "__stderr__")),
]
_STAND_INS: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.module": _module,
    "builtins.method": lambda method: [method.__func__, method.__self__],
    "builtins.property": lambda member: [member.fget, member.fset, member.fdel],
    "builtins.staticmethod": lambda member: [member.__func__],
    "builtins.classmethod": lambda member: [member.__func__],
    "builtins.dict_keys": list,
    "builtins.dict_values": list,
    "builtins.dict_items": list,
    "functools.cached_property": lambda member: [member.func],
    "weakref.ReferenceType": lambda reference: [reference()],
    "_thread.lock": _nothing,
    "_thread.RLock": _nothing,
    "_thread._local": lambda local: [vars(local)],
    "_contextvars.ContextVar": lambda variable: [variable.name],
    "_struct.Struct": lambda layout: [layout.format],
    "logging.Logger": lambda logger: [logger.name],
    "typing.ForwardRef": lambda reference: [reference.__forward_arg__],
    "typing.TypeVar": lambda variable: [variable.__name__, variable.__bound__],
    "numpy.ndarray": _array,
    "torch.Tensor": _tensor,
    "starlette.Starlette": _web,
    "starlette.Router": _web,
    "starlette.Route": _web,
    "starlette.WebSocketRoute": _web,
    "ray.Deployment": lambda deployment: [deployment.name, deployment.func_or_class],
    "ray._DeploymentHandleBase": lambda handle: [
        handle.app_name,
        handle.deployment_name,
        handle.handle_options,
    ],
}

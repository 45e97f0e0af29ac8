"""The cluster's key-value store, in which Serve keeps its own state too. Every call blocks."""

from ray_ckpt.serve.internals.ray_names import find

_MODULE = "ray.experimental.internal_kv"
_NAMESPACE = "ray_ckpt"


def get(key: str) -> bytes | None:
    value: bytes | None = find(f"{_MODULE}:_internal_kv_get")(key, namespace=_NAMESPACE)
    return value


def put(key: str, value: bytes) -> None:
    find(f"{_MODULE}:_internal_kv_put")(key, value, namespace=_NAMESPACE)


def delete_all(prefix: str) -> None:
    find(f"{_MODULE}:_internal_kv_del")(prefix, del_by_prefix=True, namespace=_NAMESPACE)

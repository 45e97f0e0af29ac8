"""Serve's contexts of the replica and of a request. Both the owner and the engine use this."""

from __future__ import annotations

from typing import Any

from ray_ckpt.serve.internals.ray_names import get


def asgi_wrapper() -> Any:
    """Return the base class that @serve.ingress gives a deployment's class."""
    return get("ASGIWrapper")


def replica_context() -> Any:
    return get("replica_context")()


def request_state() -> dict[str, Any]:
    """Return the current request's context as a dict, for `enter_request` in another process."""
    context = get("request_variable").get()
    return vars(context) if context else {}


def enter_request(state: dict[str, Any]) -> None:
    get("request_variable").set(get("RequestContext")(**state))


def sync_in_threads() -> bool:
    """Whether Serve runs a deployment's sync methods in threads, and not on its event loop."""
    return bool(getattr(get("constants"), "RAY_SERVE_RUN_SYNC_IN_THREADPOOL", False))

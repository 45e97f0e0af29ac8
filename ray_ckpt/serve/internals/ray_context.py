"""Serve's replica and request contexts, for the shell and the engine."""

from __future__ import annotations

from typing import Any

from ray_ckpt.serve.internals.ray_names import get


def asgi_wrapper() -> Any:
    return get("ASGIWrapper")


def replica_context() -> Any:
    return get("replica_context")()


def request_state() -> dict[str, Any]:
    context = get("request_variable").get()
    return vars(context) if context else {}


def enter_request(state: dict[str, Any]) -> None:
    get("request_variable").set(get("RequestContext")(**state))


def sync_in_threads() -> bool:
    return bool(getattr(get("constants"), "RAY_SERVE_RUN_SYNC_IN_THREADPOOL", False))

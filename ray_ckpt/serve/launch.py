"""`ray-ckpt launch` as a Ray Serve deployment: it runs a command, and forwards to it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from ray_ckpt.errors import ConfigError
from ray_ckpt.serve import starts
from ray_ckpt.serve.server_proxy import Proxy
from ray_ckpt.settings import Options
from ray_ckpt.workloads.command.spec import Spec

__all__ = ["Command", "build"]

_OF_SPEC = ("command", "port", "ready", "warmup", "timeout")
_OF_OPTIONS = ("store", "storage_options", "mode", "ignore", "depends_on", "version")


class _App:
    """Serve gives WebSockets only to an ASGI application."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
            return
        starts.report_request()
        replica: Any = serve.get_replica_context().servable_object
        if scope["type"] == "websocket":
            await replica.forwarder.websocket(WebSocket(scope, receive, send))
        else:
            response = await replica.forwarder.http(Request(scope, receive))
            await response(scope, receive, send)


class _Replica(Proxy):
    async def __init__(self, command: Sequence[str], **settings: Any) -> None:  # type: ignore[misc]
        await self._begin(lambda: self._start_command(*_parse({"command": command, **settings})))


# A server has a queue of its own, so it takes far more requests at once than Serve's default.
Command: Any = serve.deployment(name="Command", max_ongoing_requests=256)(
    serve.ingress(_App())(_Replica)
)


def build(args: Mapping[str, Any]) -> Any:
    """The application of a Serve YAML. `args` are those of `Command.bind`."""
    _parse(args)
    return Command.bind(**args)


def _parse(args: Mapping[str, Any]) -> tuple[Spec, Options]:
    known = (*_OF_SPEC, *_OF_OPTIONS)
    if unknown := sorted(map(str, args.keys() - known)):
        raise ConfigError(f"There is no setting {unknown[0]}. They are: {', '.join(known)}.")
    of_spec: list[Any] = list(map(args.get, _OF_SPEC))
    chosen = {name: args[name] for name in _OF_OPTIONS if args.get(name) is not None}
    if chosen.get("mode") is False:  # YAML reads a bare `off` so
        chosen["mode"] = "off"
    return Spec.parse(*of_spec), Options.parse(network="private", **chosen)

"""Makes the Serve deployment and the Serve application of SGLang, vLLM or a command."""

from collections.abc import Mapping
from typing import Any

from ray import serve
from starlette.requests import Request
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from ray_ckpt.front_end import FrontEnd
from ray_ckpt.serve import starts
from ray_ckpt.serve.server_proxy import ServerProxy, parse_arguments
from ray_ckpt.workloads.server.spec import Kind

# A server batches and queues requests itself, so it takes far more at once than Serve's default.
_MAX_ONGOING_REQUESTS = 256


class _App:
    """Passes each request to the replica's forwarder. Only an ASGI application gets WebSockets."""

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


def deployment(kind: Kind, name: str, **more_options: Any) -> Any:
    replica = serve.ingress(_App())(type(name, (ServerProxy,), {"kind": kind}))
    options = {"name": name, "max_ongoing_requests": _MAX_ONGOING_REQUESTS, **more_options}
    return serve.deployment(**options)(replica)


def application(of_deployment: Any, kind: Kind, args: Mapping[str, Any]) -> Any:
    """Bind the `args` of a Serve configuration. A wrong one fails here, before any replica."""
    arguments = {str(name): value for name, value in args.items()} | {"front_end": FrontEnd.FILE}
    parse_arguments(kind, **arguments)
    return of_deployment.bind(**arguments)

"""Makes the Serve deployment and the Serve application of SGLang, vLLM or a command."""

from collections.abc import Mapping
from typing import Any

from ray import serve

from ray_ckpt.front_end import FrontEnd
from ray_ckpt.serve import forwarding
from ray_ckpt.serve.server_proxy import ServerProxy, parse_arguments
from ray_ckpt.workloads.server.spec import Kind

# A server batches and queues requests itself, so it takes far more at once than Serve's default.
_MAX_ONGOING_REQUESTS = 256


def deployment(kind: Kind, name: str, **more_options: Any) -> Any:
    replica = forwarding.ingress(type(name, (ServerProxy,), {"kind": kind}))
    options = {"name": name, "max_ongoing_requests": _MAX_ONGOING_REQUESTS, **more_options}
    return serve.deployment(**options)(replica)


def application(of_deployment: Any, kind: Kind, args: Mapping[str, Any]) -> Any:
    """Bind the `args` of a Serve configuration. A wrong one fails here, before any replica."""
    arguments = {str(name): value for name, value in args.items()} | {"front_end": FrontEnd.FILE}
    parse_arguments(kind, **arguments)
    return of_deployment.bind(**arguments)

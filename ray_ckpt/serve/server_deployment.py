"""The Serve deployment of SGLang, vLLM or a command.

Each replica starts the server, and forwards HTTP requests and WebSockets to its port.
"""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from ray import serve

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.rpc import calls
from ray_ckpt.serve import forwarding, starts, telemetry
from ray_ckpt.serve.forwarding import Forwarder
from ray_ckpt.serve.internals import ray_worker
from ray_ckpt.serve.replica import end_actor, is_autoscaled, start_and_report
from ray_ckpt.workloads.command.workload import CommandServer
from ray_ckpt.workloads.server import listen
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.proxied import ProxiedStarter
from ray_ckpt.workloads.server.spec import Kind, ServerSpec

log = logging.getLogger("ray_ckpt")
# A server batches and queues requests itself, so it takes far more at once than Serve's default.
_MAX_ONGOING_REQUESTS = 256


def deployment(kind: Kind, name: str, **more_options: Any) -> Any:
    replica = forwarding.ingress(type(name, (ServerProxy,), {"kind": kind}))
    options = {"name": name, "max_ongoing_requests": _MAX_ONGOING_REQUESTS, **more_options}
    return serve.deployment(**options)(replica)


class _AsksForGpus(serve.Deployment):
    """Asks Ray for as many GPUs as the flags need, until the user gives `ray_actor_options`."""

    kind: Kind

    @classmethod
    def of(cls, plain: Any, kind: Kind) -> Any:
        plain.__class__ = cls  # Serve does not let us construct a deployment
        plain.kind = kind
        return plain

    def options(self, *args: Any, **kwargs: Any) -> Any:
        changed = super().options(*args, **kwargs)
        return changed if "ray_actor_options" in kwargs else self.of(changed, self.kind)

    def bind(self, *args: Any, **kwargs: Any) -> Any:
        gpus_needed = calls.find(f"{self.kind}_ext.flags:gpus_needed")
        try:
            gpus = gpus_needed(parse_arguments(self.kind, *args, **kwargs).words)
        except (ConfigError, TypeError):  # the replica reports it, or has the --config file
            gpus = 1
        actor = {**(self.ray_actor_options or {}), "num_gpus": gpus}
        return self.options(ray_actor_options=actor).bind(*args, **kwargs)


def gpu_deployment(kind: Kind, name: str) -> Any:
    """The deployment of SGLang or vLLM."""
    return _AsksForGpus.of(deployment(kind, name, ray_actor_options={"num_gpus": 1}), kind)


def application(of_deployment: Any, kind: Kind, args: Mapping[str, Any]) -> Any:
    """Bind the `args` of a Serve configuration. A wrong one fails here, before any replica."""
    arguments = {str(name): value for name, value in args.items()} | {"front_end": FrontEnd.FILE}
    parse_arguments(kind, **arguments)
    return of_deployment.bind(**arguments)


class ServerProxy:
    """The object in each replica. `deployment` makes a subclass that sets `kind`."""

    kind: Kind
    forwarder: Forwarder
    _replica: Replica | None = None

    async def __init__(self, *args: Any, **kwargs: Any) -> None:  # type: ignore[misc]
        """Takes the arguments of `parse_arguments`, except for the kind."""
        telemetry.log_to_serve()
        if is_autoscaled():
            self.record_autoscaling_stats = self._autoscaling_stats

        def start() -> Replica:
            spec = parse_arguments(self.kind, *args, **kwargs)
            self._starter = ServeStarter(spec)
            return self._starter.start()

        replica = await start_and_report(start)
        self.forwarder = self._starter.new_forwarder()
        self._replica = replica
        asyncio.get_running_loop().add_reader(replica.tree.exit_fd, self._exited, replica)

    async def _autoscaling_stats(self) -> dict[str, float]:
        return starts.autoscaling_stats()

    async def __del__(self) -> None:
        """Serve calls this once the replica's requests have finished."""
        if replica := self._replica:
            self._replica = None
            asyncio.get_running_loop().remove_reader(replica.tree.exit_fd)
            await self.forwarder.close()
            await asyncio.to_thread(replica.close)

    def _exited(self, replica: Replica) -> None:
        end_actor(f"{self._starter.server.name} exited with status {replica.tree.wait(5)}.")


def parse_arguments(
    kind: Kind, words: object = None, /, *, front_end: FrontEnd = FrontEnd.BIND, **settings: Any
) -> ServerSpec:
    """Check the arguments of `bind`. The first may also be named `command` or `flags`."""
    words = settings.pop("command" if kind == "command" else "flags", words)
    if settings.get("mode") is False:  # Serve's YAML parser reads a bare `off` as False
        settings["mode"] = "off"
    return ServerSpec.parse(kind, words, front_end, settings)


class _Logged(Progress):
    def say(self, text: str) -> None:
        log.info("%s", text)


class ServeStarter(ProxiedStarter):
    port: int  # on loopback, where SGLang or vLLM listens

    def __init__(self, spec: ServerSpec) -> None:
        super().__init__(spec, _Logged(), ray_worker.roots())

    def connect(self, server: Server) -> None:
        server.application = serve.get_replica_context().app_name
        if not isinstance(server, CommandServer):
            server.sockets = listen.bind(listen.LOOPBACK, 0)
            self.port = server.sockets[0].getsockname()[1]

    def start_plain(self, backend: Backend, failure: CheckpointError | None) -> Replica:
        """Run the plain server in the host's network, as it would run without ray-ckpt."""
        if failure:
            log.warning("%s starts cold. %s", backend.name, failure)
            telemetry.record_failure(failure.cause)
        options = msgspec.structs.replace(self.spec.options, mode="off", network="host")
        return self.run(self.plain_workload(backend, 'the mode is "off"'), options)

    def new_forwarder(self) -> Forwarder:
        """Call this on the replica's event loop, once the server has started."""
        if isinstance(self.server, CommandServer):
            upstream = self.server.upstream
            return Forwarder(upstream.host, upstream.port, upstream.new_socket)
        return Forwarder(listen.LOOPBACK, self.port)

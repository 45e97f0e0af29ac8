"""The Serve replica of a server such as SGLang. It forwards HTTP requests to the server's port."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence

import msgspec
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.lifecycle import startup
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.serve import starts, telemetry
from ray_ckpt.serve.forwarding import Forwarder
from ray_ckpt.serve.internals import ray_worker
from ray_ckpt.serve.replica import end_actor, is_autoscaled, start_and_report
from ray_ckpt.settings import Options
from ray_ckpt.workloads.command.spec import Spec
from ray_ckpt.workloads.command.workload import CommandServer
from ray_ckpt.workloads.server import listen
from ray_ckpt.workloads.server.backend import Backend, try_with_snapshots
from ray_ckpt.workloads.server.command import Command
from ray_ckpt.workloads.server.progress import Progress

log = logging.getLogger("ray_ckpt")


class _Logged(Progress):
    def say(self, text: str) -> None:
        log.info("%s", text)


class Proxy:
    """The life of a replica whose server runs beside it."""

    forwarder: Forwarder
    _replica: Replica | None = None
    # Set by the start: the server's name, and how to make the forwarder on the replica's loop.
    _name: str
    _connect: Callable[[], Forwarder]

    async def _begin(self, start: Callable[[], Replica]) -> None:
        telemetry.log_to_serve()
        if is_autoscaled():
            self.record_autoscaling_stats = self._autoscaling_stats
        replica = await start_and_report(start)
        self.forwarder, self._replica = self._connect(), replica
        asyncio.get_running_loop().add_reader(replica.tree.exit_fd, self._exited, replica)

    def _start_command(self, spec: Spec, options: Options, name: str | None = None) -> Replica:
        server = CommandServer(spec, _Logged(), roots=ray_worker.roots(), ignore=options.ignore)
        self._name = server.name = name or server.name
        server.application = serve.get_replica_context().app_name
        replica = startup.start(server, options)
        upstream = server.upstream
        self._connect = lambda: Forwarder(upstream.host, upstream.port, upstream.new_socket)
        return replica

    async def _autoscaling_stats(self) -> dict[str, float]:
        return starts.autoscaling_stats()

    async def __del__(self) -> None:
        """Serve has drained the requests."""
        replica, self._replica = self._replica, None
        if replica:
            asyncio.get_running_loop().remove_reader(replica.tree.exit_fd)
            await self.forwarder.close()
            await asyncio.to_thread(replica.close)

    def _exited(self, replica: Replica) -> None:
        end_actor(f"{self._name} exited with status {replica.tree.wait(5)}.")


class ServerProxy(Proxy):
    """Subclass it with a `backend`, and make that a deployment."""

    backend: Backend

    async def __init__(self, flags: Sequence[str]) -> None:  # type: ignore[misc]
        await self._begin(lambda: self._start(parse_flags(self.backend, flags)))

    async def __call__(self, request: Request) -> Response:
        starts.report_request()
        return await self.forwarder.http(request)

    def _start(self, command: Command) -> Replica:
        if replica := try_with_snapshots(command, lambda: self._restore(command), self._declined):
            return replica
        port = listen.free_port()
        flags = [*command.flags, "--host", listen.LOOPBACK, "--port", str(port)]
        argv = self.backend.plain_command(flags)
        spec = Spec(argv=argv, port=port, ready="/health", timeout=math.inf)
        options = msgspec.structs.replace(command.options, mode="off", network="host")
        return self._start_command(spec, options, self.backend.name)

    def _restore(self, command: Command) -> Replica:
        server = self.backend.prepare(command, _Logged(), ray_worker.roots())
        server.application = serve.get_replica_context().app_name
        if server.tls:
            raise ConfigError(
                "Under Ray Serve, TLS is the proxy's: take it out of the --config file."
            )
        server.host, server.sockets = listen.LOOPBACK, listen.bind(listen.LOOPBACK, 0)
        with server.sockets[0] as sock:
            port = sock.getsockname()[1]
            self._name, self._connect = self.backend.name, lambda: Forwarder(listen.LOOPBACK, port)
            return startup.start(server, command.options)

    def _declined(self, error: CheckpointError) -> None:
        log.warning("%s starts cold. %s", self.backend.name, error)
        telemetry.record_failure(error.cause)


def parse_flags(backend: Backend, flags: object) -> Command:
    listed = flags if isinstance(flags, list | tuple) else ()
    if not listed or not all(type(word) in (str, int, float) for word in listed):
        raise ConfigError(
            "flags must be a list with one argument in each item, such as "
            f"{backend.example_flags}. In YAML, quote JSON, true and false."
        )
    command = Command.parse([str(word) for word in listed])
    if command.create:
        raise ConfigError(f"--snapshot-mode create never serves. Run it with {backend.program}.")
    if any(word.startswith("--ssl-") for word in command.flags):
        raise ConfigError("Under Ray Serve, TLS is the proxy's: leave out the --ssl-* flags.")
    return command

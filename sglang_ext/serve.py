"""A Ray Serve deployment of SGLang, from the same snapshots as sglang-fast-launch."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import aiohttp
import msgspec
from ray import serve
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from yarl import URL

from ray_ckpt.engine import lifecycle
from ray_ckpt.engine.replica import Replica
from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.serve import internals, starts, telemetry
from ray_ckpt.serve.autoscaling.deployed import refuse_bad_policy
from sglang_ext import listen, plan
from sglang_ext.command import Command
from sglang_ext.errors import Declined, WrongFlags
from sglang_ext.plain import PlainServer
from sglang_ext.progress import Progress
from sglang_ext.workload import Server

__all__ = ["SGLang", "build"]

log = logging.getLogger("ray_ckpt")

# They describe one connection, or the proxy writes its own.
_NOT_FORWARDED = {"connection", "keep-alive", "transfer-encoding", "te", "upgrade", "expect"}
_NOT_FORWARDED |= {"date", "server"}


class _Logged(Progress):
    def say(self, text: str) -> None:
        log.info("%s", text)


class _Replica:
    """Passes every HTTP request to an SGLang server on a loopback port."""

    async def __init__(self, flags: Sequence[str]) -> None:  # type: ignore[misc]
        began = time.perf_counter()
        self._replica: Replica | None = None
        telemetry.log_to_serve()
        refuse_bad_policy()
        if internals.autoscaling_config():  # without one, older Ray fails on this hook
            self.record_autoscaling_stats = self._autoscaling_stats
        try:
            replica, self._port = await asyncio.to_thread(_start, _command(flags))
        except CheckpointError as error:
            telemetry.record_failure(error.cause)
            raise
        self._client = aiohttp.ClientSession(
            # Ours must expire first, or a request meets a connection that SGLang is closing.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=0.5),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )
        self._replica = replica
        asyncio.get_running_loop().add_reader(replica.tree.exit_fd, _exit, replica)
        telemetry.record_start(replica.info)
        starts.report_start(replica.info, time.perf_counter() - began)

    async def __call__(self, request: Request) -> Response:
        starts.report_request()
        path = request.scope["path"].removeprefix(request.scope.get("root_path", "")) or "/"
        url = URL.build(scheme="http", host=listen.LOOPBACK, port=self._port, path=path)
        answer = await self._client.request(
            request.method,
            url.with_query(request.query_params.multi_items()),
            headers=[item for item in request.headers.items() if item[0] not in _NOT_FORWARDED],
            data=await request.body() or None,
            allow_redirects=False,
        )
        response = StreamingResponse(_body(answer), answer.status)
        headers = [(name.lower(), value) for name, value in answer.raw_headers]
        response.raw_headers = [item for item in headers if item[0].decode() not in _NOT_FORWARDED]
        return response

    async def _autoscaling_stats(self) -> dict[str, float]:
        return starts.autoscaling_stats()

    async def __del__(self) -> None:
        """Serve has drained the requests."""
        replica, self._replica = self._replica, None
        if replica:
            asyncio.get_running_loop().remove_reader(replica.tree.exit_fd)
            await self._client.close()
            await asyncio.to_thread(replica.close)


# SGLang batches, so it needs far more requests at once than Serve's default of five.
SGLang: Any = serve.deployment(
    name="SGLang", max_ongoing_requests=256, ray_actor_options={"num_gpus": 1}
)(_Replica)


def build(args: Mapping[str, Any]) -> Any:
    """The application of a Serve YAML. `flags` lists the arguments of sglang-fast-launch."""
    if unknown := sorted(args.keys() - {"flags"}):
        raise ConfigError(f"sglang_ext.serve:build takes only `flags`, not {', '.join(unknown)}.")
    _command(args.get("flags"))
    return SGLang.bind(args["flags"])


def _command(flags: object) -> Command:
    listed = flags if isinstance(flags, list | tuple) else ()
    if not listed or not all(type(word) in (str, int, float) for word in listed):
        raise ConfigError(
            "flags must be a list with one argument in each item, such as "
            "['--model-path=Qwen/Qwen3-8B', '--tp-size=1']. In YAML, quote JSON, true and false."
        )
    command = Command.parse([str(word) for word in listed])
    if command.create:
        raise ConfigError("--snapshot-mode create never serves. Run it with sglang-fast-launch.")
    if any(word.startswith("--ssl-") for word in command.flags):
        raise ConfigError("Under Ray Serve, TLS is the proxy's: leave out the --ssl-* flags.")
    return command


def _start(command: Command) -> tuple[Replica, int]:
    """The server and its port."""
    if command.options.mode != "off":
        try:
            return _start_hooked(command)
        except (Declined, WrongFlags) as error:
            if command.needs_snapshot:
                raise
            log.warning("SGLang starts cold. %s", error)
            telemetry.record_failure(error.cause)
    server = PlainServer(command)
    options = msgspec.structs.replace(command.options, mode="off", network="host")
    return lifecycle.start(server, options), server.port


def _start_hooked(command: Command) -> tuple[Replica, int]:
    progress, folder = _Logged(), internals.runtime_resources()
    chosen = plan.make(command, progress.step, roots={"ray": folder} if folder else {})
    if chosen.tls:
        raise ConfigError("Under Ray Serve, TLS is the proxy's: take it out of the --config file.")
    chosen.fields["host"] = listen.LOOPBACK
    (sock,) = listen.bind(listen.LOOPBACK, 0)
    with sock:
        port = sock.getsockname()[1]
        return lifecycle.start(Server(chosen, [sock], progress), command.options), port


async def _body(answer: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    # If the client has left, this closes the connection, and SGLang stops generating.
    async with answer:
        async for chunk in answer.content.iter_any():
            yield chunk


def _exit(replica: Replica) -> None:
    # Serve would send requests until three health checks had failed. A dead actor gets none.
    log.error("SGLang exited with status %s. Ending this replica.", replica.tree.wait(5))
    telemetry.flush_logs()
    os._exit(1)

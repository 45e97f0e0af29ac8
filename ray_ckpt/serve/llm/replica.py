"""What both server classes do: decide who serves the model, and start and stop the server."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import msgspec
from ray import serve

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.rpc import calls
from ray_ckpt.serve import starts, telemetry
from ray_ckpt.serve.internals import ray_llm
from ray_ckpt.serve.internals.ray_spares import ALSO_IMPORT
from ray_ckpt.serve.llm import placement
from ray_ckpt.serve.llm.client import Client
from ray_ckpt.serve.llm.command_line import CommandLine, for_sglang, for_vllm
from ray_ckpt.serve.llm.metrics import MetricsRelay
from ray_ckpt.serve.replica import end_actor, is_autoscaled, start_and_report
from ray_ckpt.serve.server_deployment import ServeStarter, parse_arguments
from ray_ckpt.settings import Options
from ray_ckpt.workloads.server.backend import Backend, Server
from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from ray_ckpt.workloads.server.hooked import HookedServer
from ray_ckpt.workloads.server.spec import Kind, ServerSpec

if TYPE_CHECKING:
    from ray_ckpt.serve.llm.environment import ImportEffects

T = TypeVar("T")
log = logging.getLogger("ray_ckpt")
_OPTIONS = "ray_ckpt"  # our entry in an LLMConfig's experimental_configs
# A variable in the runtime environment of a deployment that has Ray's own placement. It says why.
_DECLINED = "RAY_CKPT_LLM_DECLINED"
_REQUEST_METHODS = "chat completions embeddings transcriptions score tokenize detokenize"


class _LeftToRay(CheckpointError):
    """Ray's own class is to serve the model."""


class LLMReplica:
    """Mixed in before Ray's class. A subclass sets the class variables."""

    kind: ClassVar[Kind]
    import_effects: ClassVar[ImportEffects]
    our_module: ClassVar[str]  # the module of that subclass

    checkpoint_info: CheckpointInfo
    _replica: Replica | None = None
    _relay: MetricsRelay | None = None

    def __init_subclass__(cls) -> None:
        if LLMReplica in cls.__bases__:
            for name in _REQUEST_METHODS.split():
                if method := getattr(cls, name, None):
                    setattr(cls, name, _counted(method))

    @classmethod
    def get_deployment_options(cls, llm_config: Any) -> dict[str, Any]:
        """Ray calls this when it builds the application. A wrong option of ours fails here."""
        options: dict[str, Any] = super().get_deployment_options(llm_config)  # type: ignore[misc]
        ours = _spec_without_flags(cls.kind, llm_config).options
        try:
            if ours.mode == "off":
                raise Declined('The mode is "off".')
            cls._describe(llm_config)
            options = placement.with_gpus_in_replica(options)
            variables = {ALSO_IMPORT: cls.our_module}
        except (Declined, WrongFlags) as error:
            variables = {_DECLINED: str(error)}
        env = options["ray_actor_options"]["runtime_env"]
        env["env_vars"] = {**env.get("env_vars", {}), **variables}
        return options

    @staticmethod
    def why_declined(runtime_env: Mapping[str, Any]) -> str | None:
        """Why a replica with this runtime environment does not try to use a snapshot."""
        variables = runtime_env.get("env_vars", {})
        if _DECLINED in variables or ALSO_IMPORT not in variables:
            unknown = "Its ray_actor_options are not those that its server_cls asked for."
            return str(variables.get(_DECLINED, unknown))
        return None

    @staticmethod
    def with_options(changes: Mapping[str, Any], llm_config: Any, **more: Any) -> dict[str, Any]:
        """Return the constructor's arguments, with some of our options overridden."""
        given = llm_config.experimental_configs
        ours = dict(given.get(_OPTIONS, {}))
        for name, value in changes.items():  # lists add up, as in Options.updated
            before = ours.get(name) or ()
            before = [before] if isinstance(before, str | os.PathLike) else before
            ours[name] = [*before, *value] if isinstance(value, tuple) else value
        changed = llm_config.model_copy(update={"experimental_configs": {**given, _OPTIONS: ours}})
        return {"llm_config": changed, **more}

    @classmethod
    def with_workload(
        cls, llm_config: Any, application: str, function: Callable[[Workload, Options], T]
    ) -> T:
        """Call `function` with what a replica would start, for `explain` and `prefetch`."""
        starter: ServeStarter
        with cls.import_effects.undone():
            try:
                starter = cls._new_starter(llm_config)
                server = starter.workload()
            except (Declined, WrongFlags) as error:
                starter = ServeStarter(_spec_without_flags(cls.kind, llm_config))
                assert starter.backend is not None
                server = starter.plain_workload(starter.backend, f"Ray's class serves it. {error}")
            server.application = application
            return function(server, starter.spec.options)

    @classmethod
    def _describe(cls, llm_config: Any) -> CommandLine:
        """Raises Declined or WrongFlags if the config alone rules out a snapshot."""
        if reason := ray_llm.why_engine_must_be_rays(cls.kind, llm_config):
            raise Declined(reason)
        line = (for_vllm if cls.kind == "vllm" else for_sglang)(llm_config)
        flags = calls.find(f"{cls.kind}_ext.flags:parse")(line.words)
        variables = (llm_config.runtime_env or {}).get("env_vars") or {}
        calls.find(f"{cls.kind}_ext.refusals:check")(flags, variables)
        return line

    @classmethod
    def _new_starter(cls, llm_config: Any) -> _Starter:
        if reason := cls.why_declined({"env_vars": os.environ}):
            raise Declined(reason)
        line = cls._describe(llm_config)
        return _Starter(cls.kind, line, llm_config.experimental_configs.get(_OPTIONS, {}))

    async def _start(
        self,
        llm_config: Any,
        use_server: Callable[[Client], Awaitable[None]],
        use_rays_engine: Callable[[bool], Awaitable[None]],
    ) -> None:
        """Start our server and call `use_server`, or else call `use_rays_engine`.

        The latter is told whether this replica has the GPUs that Ray's workers would have had.
        """
        telemetry.log_to_serve()
        if is_autoscaled():
            self.record_autoscaling_stats = self._autoscaling_stats
        began = time.perf_counter()
        try:
            replica = await start_and_report(lambda: self._start_server(llm_config))
        except _LeftToRay as error:
            log.warning(
                "Ray's own class serves %s, from a cold start. %s", llm_config.model_id, error
            )
            await use_rays_engine(self.why_declined({"env_vars": os.environ}) is None)
            seconds = time.perf_counter() - began
            info = CheckpointInfo(origin="cold", reason=str(error), timings={"total": seconds})
            telemetry.record_start(info)  # without the cause, which has been counted already
            self.checkpoint_info = msgspec.structs.replace(info, cause=error.cause)
            starts.report_start(self.checkpoint_info, seconds)
            return
        self.checkpoint_info = replica.info
        self._client = self._starter.new_client(replica)
        self._replica = replica
        asyncio.get_running_loop().add_reader(replica.tree.exit_fd, self._exited, replica)
        await use_server(self._client)
        if llm_config.log_engine_metrics:
            self._relay = MetricsRelay(self._client.metrics, f"{self.kind}:", self._metric_tags())
            # SGLang's counts include its warm-up, while vLLM's were reset after it.
            await asyncio.to_thread(self._relay.start, skip_so_far=self.kind == "sglang")

    def _start_server(self, llm_config: Any) -> Replica:
        with self.import_effects.undone():
            try:
                self._starter = self._new_starter(llm_config)
            except (Declined, WrongFlags) as error:
                if _spec_without_flags(self.kind, llm_config).options.effective_mode == "require":
                    lead = f'Cannot restore {llm_config.model_id}, and the mode is "require"'
                    raise error.restated(f"{lead}: {error.problem}") from None
                raise _left_to_ray(error) from None
            return self._starter.start()

    def _metric_tags(self) -> dict[str, str]:
        return {"ReplicaId": serve.get_replica_context().replica_id.unique_id}

    async def _autoscaling_stats(self) -> dict[str, float]:
        return starts.autoscaling_stats()

    async def _ray_ckpt_published(self) -> dict[str, Any]:
        """`ray-ckpt build` calls this, by the name in shell.PUBLISHED."""
        if self._replica:
            await asyncio.to_thread(self._replica.wait_published)
        return msgspec.structs.asdict(self.checkpoint_info)

    async def __del__(self) -> None:
        """Serve calls this once the replica's requests have finished."""
        if replica := self._replica:
            self._replica = None
            asyncio.get_running_loop().remove_reader(replica.tree.exit_fd)
            if self._relay:
                await asyncio.to_thread(self._relay.stop)
            await self._client.close()
            await asyncio.to_thread(replica.close)
        if rays := getattr(super(), "__del__", None):
            await rays()

    def _exited(self, replica: Replica) -> None:
        end_actor(f"{self._starter.server.name} exited with status {replica.tree.wait(5)}.")


class _Starter(ServeStarter):
    def __init__(self, kind: Kind, line: CommandLine, options: Mapping[str, Any]) -> None:
        # Other users of the node can reach the server's port, so it gets a key. No snapshot has it.
        self._api_key = secrets.token_hex(16)
        self._settings = line.settings
        words = [*line.words, f"--api-key={self._api_key}"]
        super().__init__(parse_arguments(kind, words, front_end=FrontEnd.FILE, **options))

    def workload(self) -> Server:
        server = super().workload()
        assert isinstance(server, HookedServer)
        if reason := server.why_no_snapshot:
            raise Declined(str(reason))
        server.settings = self._settings
        return server

    def start_plain(self, backend: Backend, failure: CheckpointError | None) -> Replica:
        raise _left_to_ray(failure or Declined('The mode is "off".'))

    def new_client(self, replica: Replica) -> Client:
        assert isinstance(self.server, HookedServer)
        return Client(replica.tree, self.server.frontend, self.port, self._api_key)


def _left_to_ray(reason: CheckpointError) -> _LeftToRay:
    error = _LeftToRay(str(reason))
    error.cause = reason.cause
    return error


def _spec_without_flags(kind: Kind, llm_config: Any) -> ServerSpec:
    """Checks our options, and raises ConfigError for a wrong one."""
    given = llm_config.experimental_configs.get(_OPTIONS, {})
    if not isinstance(given, Mapping):
        raise ConfigError(
            f"{_OPTIONS} in experimental_configs must be a mapping, such as {{mode: restore}}."
        )
    return parse_arguments(kind, [llm_config.model_id], front_end=FrontEnd.FILE, **given)


def _counted(method: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Count each call for the autoscaling policies. Serve streams a generator that is returned."""

    @functools.wraps(method)
    async def counted(*args: Any, **kwargs: Any) -> Any:
        starts.report_request()
        result = method(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    del counted.__wrapped__  # or Serve would take it for a generator function, as `method` may be
    return counted

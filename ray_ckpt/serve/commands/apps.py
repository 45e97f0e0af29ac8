"""Builds or examines an application's deployments, on a Ray cluster that we start for that.

A lookup key and a snapshot's inputs depend on what Ray sets up for a replica, such as its runtime
environment, its GPUs and OMP_NUM_THREADS. Only Ray gets all of that right, so the work is done in
Ray's workers.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
import ray
from ray import serve

from ray_ckpt.errors import CheckpointError, ConfigError, Unsupported
from ray_ckpt.lifecycle.workload import Workload
from ray_ckpt.node.private import make_folder
from ray_ckpt.serve import decorator
from ray_ckpt.serve.commands.shutdown import disconnect
from ray_ckpt.serve.commands.targets import Target
from ray_ckpt.serve.internals import ray_cluster, ray_names
from ray_ckpt.serve.llm.replica import LLMReplica
from ray_ckpt.serve.shell import PUBLISHED
from ray_ckpt.serve.workload import ServeWorkload
from ray_ckpt.settings import Options, cache_dir

T = TypeVar("T")
# To Ray, CPUs are only a number, which need not be real. With this many, no deployment has to wait.
_CPUS = 1024
_FAIL_AND_STOP_FAST: dict[str, Any] = {
    "graceful_shutdown_wait_loop_s": 0.1,
    "max_constructor_retry_count": 1,
}


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    """One deployment of an application, with the overrides of a config file applied."""

    name: str
    cls: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    actor: dict[str, Any]  # its ray_actor_options, without those that choose a node
    config: dict[str, Any]


@contextlib.contextmanager
def own_cluster(app_dir: str, runtime_env: dict[str, Any]) -> Iterator[None]:
    """Run a new Ray cluster, since a build on the one at RAY_ADDRESS would replace its apps."""
    if error := ray_names.missing():
        raise error
    if not runtime_env.get("working_dir"):
        folders = [os.path.abspath(app_dir), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    try:
        try:
            ray_cluster.start_cluster(
                num_cpus=_CPUS, runtime_env=runtime_env, logging_level=logging.ERROR
            )
        except (ValueError, TypeError, ray.exceptions.RuntimeEnvSetupError) as error:
            raise ConfigError(f"Ray refuses the runtime environment: {error}") from None
        yield
    finally:
        disconnect()


def each(
    targets: Sequence[Target], changes: dict[str, Any], function: Callable[[Workload, Options], T]
) -> list[tuple[str, str, T]]:
    """Call `function` for each deployment with snapshots, in a worker set up like its replicas.

    `changes` replace fields of the options. Returns application, deployment and result.
    """
    return _per_target(targets, _each, changes, function)


def build(targets: Sequence[Target], changes: dict[str, Any]) -> list[tuple[str, str, Any]]:
    """Start each deployment that uses snapshots once.

    Each result has the fields of CheckpointInfo, or is the reason why the start failed.
    """
    # Use an empty node cache. Otherwise a snapshot that the store has lost would count as built.
    make_folder(cache_dir())
    with tempfile.TemporaryDirectory(prefix="build-", dir=cache_dir()) as cache:
        serve.start(proxy_location="Disabled")
        return _per_target(targets, _build, changes, cache)


def _per_target(targets: Sequence[Target], task: Any, *args: Any) -> list[tuple[str, str, Any]]:
    """Run `task` for each application, in a worker that has its runtime environment."""
    results = []
    for target in targets:
        options = {"num_cpus": 0, "runtime_env": target.runtime_env}
        results += _run(task, options, target, *args)
    if not results:
        paths = ", ".join(target.import_path for target in targets)
        raise ConfigError(f"No deployment of {paths} is @checkpointable, or has our server_cls.")
    return results


def _run(function: Callable[..., T], options: dict[str, Any], *args: Any) -> T:
    """Call a function in a new Ray worker, and raise its CheckpointError here."""
    task: Any = ray.remote(max_retries=0, max_calls=1)(_returning_errors)
    try:
        result: T | CheckpointError = ray.get(task.options(**options).remote(function, args))
    except (ray.exceptions.RuntimeEnvSetupError, ValueError) as error:
        raise ConfigError(str(error)) from None
    except ray.exceptions.RayError as error:
        raise CheckpointError(str(error)) from None
    if isinstance(result, CheckpointError):
        raise result
    return result


def _returning_errors(function: Callable[..., T], args: tuple[Any, ...]) -> T | CheckpointError:
    try:
        return function(*args)
    except CheckpointError as error:
        return error  # if it were raised, Ray would add a traceback to its message


def _import_deployments(target: Target, changes: dict[str, Any]) -> list[Deployment]:
    try:
        deployments = ray_cluster.import_application(target.import_path, target.args, target.name)
    except Exception as error:
        why = f"{type(error).__name__}: {error}"
        raise ConfigError(f"Cannot import {target.import_path}: {why}") from None
    if unknown := target.overrides.keys() - {each.name for each in deployments}:
        raise ConfigError(f"{target.import_path} has no deployment named {min(unknown)!r}.")
    return [_with_overrides(it, target.overrides.get(it.name, {}), changes) for it in deployments]


def _with_overrides(given: Any, override: dict[str, Any], changes: dict[str, Any]) -> Deployment:
    actor = override.get("ray_actor_options", given.ray_actor_options) or {}
    env = _merged(dict(ray.get_runtime_context().runtime_env), actor.get("runtime_env") or {})
    resources = {"num_cpus": actor.get("num_cpus", 1), "num_gpus": actor.get("num_gpus") or 0}
    settings = ("user_config", "max_ongoing_requests")
    args, kwargs = given.init_args, given.init_kwargs
    if _serves_llm(given.func_or_class):
        args, kwargs = (), LLMReplica.with_options(changes, *args, **kwargs)
    return Deployment(
        name=given.name,
        cls=decorator.with_options(given.func_or_class, changes),
        args=args,
        kwargs=kwargs,
        actor={**resources, "runtime_env": env},
        config={name: override.get(name, getattr(given, name)) for name in settings},
    )


def _merged(parent: dict[str, Any], child: dict[str, Any]) -> dict[str, Any]:
    variables = {**parent.get("env_vars", {}), **child.get("env_vars", {})}
    return {**parent, **child, "env_vars": variables}


def _serves_llm(cls: Any) -> bool:
    """Whether this is one of our server classes for `ray.serve.llm`."""
    return isinstance(cls, type) and issubclass(cls, LLMReplica)


def _checkpointable(deployments: list[Deployment]) -> Iterator[Deployment]:
    """Yield those that use snapshots. Raise if one needs more GPUs than this node has."""
    for part in deployments:
        if isinstance(part.cls, decorator.StandInType) or _serves_llm(part.cls):
            if (wanted := part.actor["num_gpus"]) > (gpus := ray.cluster_resources().get("GPU", 0)):
                raise Unsupported(
                    f"{part.name} asks for {wanted:g} GPUs and this node has {gpus:g}.",
                    fix="Run this on a node like those that serve it.",
                )
            yield part


def _each(target: Target, changes: dict[str, Any], function: Any) -> list[tuple[str, str, Any]]:
    return [
        (target.name, it.name, _run(_call_with_workload, it.actor, target.name, it, function))
        for it in _checkpointable(_import_deployments(target, changes))
    ]


def _call_with_workload(app_name: str, part: Deployment, function: Callable[..., T]) -> T:
    if _serves_llm(part.cls):
        result: T = part.cls.with_workload(part.kwargs["llm_config"], app_name, function)
        return result
    blueprint = decorator.blueprint_of(part.cls)
    if blueprint.obstacle:
        raise Unsupported(f"{part.name} has no snapshots: {blueprint.obstacle}.")
    with contextlib.closing(asyncio.new_event_loop()) as unused:
        workload = ServeWorkload(blueprint, part.args, part.kwargs, unused, app_name)
        return function(workload, blueprint.options)


def _build(target: Target, changes: dict[str, Any], cache: str) -> list[tuple[str, str, Any]]:
    # A build must capture, even if the application's own mode never does.
    parts = _import_deployments(target, {**changes, "mode": "auto"})
    results = []
    for part in _checkpointable(parts):
        # Ray's own class would serve it, and would wait for a placement group that a build lacks.
        if _serves_llm(part.cls) and (reason := LLMReplica.why_declined(part.actor["runtime_env"])):
            results.append((target.name, part.name, reason))
            continue
        deployments = [_for_build(each, each is part, cache) for each in parts]
        results.append((target.name, part.name, _start_once(target.name, part.name, deployments)))
    return results


def _for_build(part: Deployment, wanted: bool, cache: str) -> Any:
    """Make a Serve deployment. Only the `wanted` one has a replica at first.

    The others start if it calls them, and use no GPU until then.
    """
    idle = {"autoscaling_config": {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}}
    empty_cache = {"RAY_CKPT_CACHE_DIR": cache, "RAY_CKPT_RAM_CACHE_SIZE": "0"}
    env = _merged(part.actor["runtime_env"], {"env_vars": empty_cache})
    options = {**part.config, **_FAIL_AND_STOP_FAST, **({} if wanted else idle)}
    deployment = serve.deployment(
        part.cls, name=part.name, ray_actor_options={**part.actor, "runtime_env": env}, **options
    )
    return ray_cluster.with_arguments(deployment, part.args, part.kwargs)


def _start_once(app_name: str, name: str, deployments: list[Any]) -> Any:
    """Deploy, wait until the snapshot of `name` is in the store, and delete the application."""
    try:
        handle = ray_cluster.deploy(app_name, name, deployments)
        return getattr(handle, PUBLISHED).remote().result()
    except Exception as error:
        application = serve.status().applications.get(app_name)
        status = application.deployments.get(name) if application else None
        return (status and status.message) or str(getattr(error, "cause", error))
    finally:
        serve.delete(app_name)

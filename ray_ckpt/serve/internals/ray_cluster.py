"""What our subcommands do with a cluster: start a private one, deploy, and find replicas."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import ray

from ray_ckpt.serve.internals.ray_names import find, get


def start_cluster(**settings: Any) -> None:
    no_idle_workers = {"prestart_worker_first_driver": False, "enable_worker_prestart": False}
    ray.init(address="local", include_dashboard=False, _system_config=no_idle_workers, **settings)


def import_application(import_path: str, args: dict[str, Any], name: str) -> list[Any]:
    """Return an application's deployments. Each comes after the deployments that it calls.

    Among their arguments, the bound deployments have already been replaced by handles.
    """
    module, _, attribute = import_path.rpartition(":" if ":" in import_path else ".")
    make = find("ray.serve._private.api:call_user_app_builder_with_args_if_necessary")
    application = make(find(f"{module}:{attribute}"), args)
    return list(find("ray.serve._private.build_app:build_app")(application, name=name).deployments)


def replicas() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Yield each replica's application, its deployment, and Serve's details of it."""
    client = get("client")(raise_if_no_controller_running=False)
    applications = client.get_serve_details()["applications"] if client else {}
    for app, application in applications.items():
        for name, deployment in application["deployments"].items():
            yield from ((app, name, replica) for replica in deployment["replicas"])


def call_in_replica(details: dict[str, Any], function: Callable[[Any], Any]) -> Any:
    """Return an ObjectRef of the function's result, or None if the replica has no process."""
    if not details.get("pid"):
        return None
    try:
        actor = ray.get_actor(details["actor_name"], get("constants").SERVE_NAMESPACE)
    except ValueError:
        return None
    return actor.__ray_call__.remote(function)


def with_arguments(deployment: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return deployment.options(_init_args=args, _init_kwargs=kwargs)


def deploy(name: str, ingress: str, deployments: list[Any]) -> Any:
    """Run deployments that `import_application` returned, and return a handle to `ingress`."""
    built = find("ray.serve._private.build_app:BuiltApplication")(
        name=name,
        route_prefix=None,
        logging_config=None,
        ingress_deployment_name=ingress,
        deployments=deployments,
        deployment_handles={},
        external_scaler_enabled=False,
    )
    return get("client")().deploy_applications([built])[0]

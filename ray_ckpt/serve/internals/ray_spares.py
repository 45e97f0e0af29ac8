"""Asks Ray for an idle worker. Ray does not replace idle workers once actors have taken them."""

import importlib
import logging
import threading
from contextlib import suppress

import ray

from ray_ckpt.serve.internals.ray_names import find

# A variable in a deployment's runtime environment. It names a module for its workers to import.
ALSO_IMPORT = "RAY_CKPT_SPARE_IMPORT"
# If the worker started at once, its imports would slow down the replica's first request.
_DELAY_SECONDS = 0.5
# Long enough that the worker is still there after its deployment is deleted or changed.
_KEEP_SECONDS = 86400
_REPLICA_MODULES = (
    "ray.serve._private.replica",
    "ray.serve._private.controller",
    "ray._common.pydantic_compat",
    "ray._private.arrow_serialization",
    "pydantic.v1",
)


def import_replica() -> None:
    """Import what Ray would import between being given a replica and calling its constructor."""
    for name in _REPLICA_MODULES:
        with suppress(ImportError):
            importlib.import_module(name)


def ask_soon() -> None:
    timer = threading.Timer(_DELAY_SECONDS, _ask)
    timer.daemon = True
    timer.start()


def _ask() -> None:
    try:
        worker = find("ray._private.worker:global_worker")
        env = ray.runtime_env.RuntimeEnv.deserialize(worker.runtime_env)
        info = find("ray._private.utils:get_runtime_env_info")(env)
        # Ray gives an actor to an idle worker only if this text is exactly the same.
        info.serialized_runtime_env = worker.runtime_env
        request = find("ray.core.generated.node_manager_pb2:PrestartWorkersRequest")(
            language="PYTHON",
            job_id=worker.current_job_id.binary(),
            runtime_env_info=info,
            keep_alive_duration_secs=_KEEP_SECONDS,
            num_workers=1,
        )
        address = find("ray._common.network_utils:build_address")(
            worker.node.node_ip_address, worker.node.node_manager_port
        )
        with find("ray._private.grpc_utils:init_grpc_channel")(address) as channel:
            stub = find("ray.core.generated.node_manager_pb2_grpc:NodeManagerServiceStub")
            stub(channel).PrestartWorkers(request, timeout=30)
    except Exception as error:
        logging.getLogger("ray_ckpt").warning(
            "Ray %s keeps no spare worker for the next replica: %r", ray.__version__, error
        )

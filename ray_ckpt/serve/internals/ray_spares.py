"""Ray's idle workers, which it does not replace by itself once actors have taken them."""

import importlib
import logging
import threading
from contextlib import suppress

import ray

from ray_ckpt.serve.internals.ray_names import find

_DELAY_SECONDS = 0.5  # a worker's imports would slow the replica's first request
_KEEP_SECONDS = 86400  # so long it outlives a deployment that is deleted or changed
_OF_A_REPLICA = (
    "ray.serve._private.replica",
    "ray.serve._private.controller",
    "ray._common.pydantic_compat",
    "ray._private.arrow_serialization",
    "pydantic.v1",
)


def import_replica() -> None:
    """What Ray would import between getting a replica and calling its constructor."""
    for name in _OF_A_REPLICA:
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
        info.serialized_runtime_env = worker.runtime_env  # Ray matches workers by this very text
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

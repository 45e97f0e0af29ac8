"""A Ray cluster with Serve on this machine, for tests and benchmarks."""

import contextlib
import dataclasses
import os
import tempfile
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from tests.support.ports import free_port

PROJECT = Path(__file__).parent.parent.parent


@dataclasses.dataclass
class Cluster:
    url: str
    grpc_address: str
    metrics_url: str
    logs: Path

    def metrics(self) -> list[str]:
        """The lines that Prometheus would scrape."""
        from ray._private.authentication import http_token_authentication as tokens

        # Newer releases of Ray make a token for a local cluster, and ask for it here.
        request = urllib.request.Request(
            self.metrics_url, headers=tokens.get_auth_headers_if_auth_enabled({})
        )
        with urllib.request.urlopen(request, timeout=60) as reply:
            return str(reply.read(), "utf-8").splitlines()

    def replica_log(self, replica_id: str) -> str:
        return "".join(path.read_text() for path in self.logs.glob(f"serve/*{replica_id}*.log"))


def deploy(*targets: Any) -> list[Any]:
    """`serve.run_many`, with the replicas' own words if it fails."""
    from ray import serve

    try:
        return serve.run_many(targets)
    except RuntimeError as error:
        for application in serve.status().applications.values():
            for deployment in application.deployments.values():
                error.add_note(deployment.message)
        raise


@contextlib.contextmanager
def cluster(
    folder: str | Path,
    *,
    http: bool = True,
    grpc_servicers: Sequence[str] = (),
    env: dict[str, str] | None = None,
    **init: Any,
) -> Iterator[Cluster]:
    """Its replicas keep their store and their cache under `folder`."""
    import ray
    from ray import serve

    from ray_ckpt.serve.commands.shutdown import disconnect

    settings = {
        "RAY_CKPT_STORE": str(Path(folder, "store")),
        "RAY_CKPT_CACHE_DIR": str(Path(folder, "cache")),
        "PYTHONPATH": str(PROJECT),
        "RAY_SERVE_PROXY_MIN_DRAINING_PERIOD_S": "0.1",
        "RAY_memory_monitor_refresh_ms": "0",
        **(env or {}),
    }
    http_port, grpc_port, metrics_port = free_port(), free_port(), free_port()
    # Not under `folder`: the path of a Unix socket has at most 107 bytes.
    scratch = tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True)
    with scratch, contextlib.ExitStack() as stack:
        with mock.patch.dict(os.environ, settings):
            context: Any = ray.init(
                address="local",
                include_dashboard=False,
                _temp_dir=scratch.name,
                _metrics_export_port=metrics_port,
                _system_config={
                    "metrics_report_interval_ms": 1000,
                    "prestart_worker_first_driver": False,
                },
                **{
                    "num_cpus": 16,
                    "object_store_memory": 200 << 20,
                    "log_to_driver": False,
                    **init,
                },
            )
        stack.callback(disconnect)
        stack.callback(serve.shutdown)
        grpc = {"port": grpc_port, "grpc_servicer_functions": list(grpc_servicers)}
        serve.start(
            proxy_location="HeadOnly" if http else "Disabled",
            http_options={"host": "127.0.0.1", "port": http_port},
            grpc_options=grpc if grpc_servicers else None,
        )
        yield Cluster(
            url=f"http://127.0.0.1:{http_port}",
            grpc_address=f"127.0.0.1:{grpc_port}",
            metrics_url=f"http://127.0.0.1:{metrics_port}/metrics",
            logs=Path(context.address_info["session_dir"], "logs"),
        )

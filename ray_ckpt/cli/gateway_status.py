"""ray-ckpt status URL: what a gateway's models are doing."""

import msgspec

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.gateway_client import GatewayClient
from ray_ckpt.pool.status import NodeStatus, Status
from ray_ckpt.sizes import show_size

_HEADER = ("MODEL", "STATE", "GPU", "RAM", "RUNNING", "QUEUED", "LAST WAKE", "PROBLEM")


class _Answer(msgspec.Struct):
    models: list[Status]
    nodes: list[NodeStatus]


def show(url: str, as_json: bool) -> None:
    answer = GatewayClient(url).call("GET", "/status", _Answer)
    rows = answer.models
    if as_json:
        return common.print_json(rows)
    if any(row.replica for row in rows):
        common.print_table(("REPLICA", *_HEADER), [(it.replica, *_cells(it)) for it in rows])
    else:
        common.print_table(_HEADER, map(_cells, rows))
    for row in rows:
        if row.progress:
            print(f"{row.name}: {row.progress}")
        if row.not_replaced:
            print(f"{row.name} is still its previous version. {row.not_replaced}")
    for note in dict.fromkeys(node.no_snapshots for node in answer.nodes if node.no_snapshots):
        print(note)


def _cells(row: Status) -> tuple[object, ...]:
    return (
        row.name,
        _state(row),
        *(show_size(size) if size else "-" for size in (row.gpu_bytes, row.host_bytes)),
        row.running,
        row.queued,
        "-" if row.last_wake_seconds is None else f"{row.last_wake_seconds:.2f} s",
        " ".join((row.problem or "-").split()),
    )


def _state(row: Status) -> str:
    if row.target:
        return f"{row.state} -> {row.target}"
    marks = {"pinned": row.pinned, "changed": row.changed, "needs a restart": row.needs_restart}
    shown = ", ".join(mark for mark, applies in marks.items() if applies)
    return f"{row.state} ({shown})" if shown else row.state

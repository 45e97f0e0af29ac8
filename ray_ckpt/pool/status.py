"""What a pool reports of each model, and of its node."""

from typing import Literal

import msgspec

from ray_ckpt.pool.state import State


class Status(msgspec.Struct, kw_only=True):
    name: str
    state: State
    target: State | None = None  # the state that it is changing to
    pinned: bool = False
    changed: bool = False  # it was changed while it ran, so it differs from its snapshot
    needs_restart: bool = False  # it was changed and has since ended, which lost the change
    failing: bool = False  # its last start or wake has failed
    gpus: tuple[str, ...] = ()
    gpu_bytes: int = 0  # on all of its GPUs together
    must_keep_context: bool = False  # it can go on standby, but never be asleep
    host_bytes: int = 0  # the RAM of its processes, and of its saved GPU memory
    running: int = 0
    queued: int = 0
    requests: int = 0
    wakes: int = 0  # starts count too
    failures: int = 0
    last_wake_seconds: float | None = None
    origin: str | None = None  # of its last start, as in CheckpointInfo
    reason: str | None = None  # why its last start was not a restore
    problem: str | None = None  # its last failure, or why it has no snapshot
    not_replaced: str | None = None  # why the version in the gateway's file has not taken over
    progress: str | None = None  # how far the download or upload of its snapshot is
    replica: str | None = None  # the Ray Serve replica whose pool it is in


class Gpu(msgspec.Struct):
    uuid: str
    capacity_bytes: int
    free_bytes: int


class Period(msgspec.Struct):
    """A part of a model's timeline. It lasts until the next one begins."""

    since: float  # in seconds since 1970
    state: State | Literal["waking"]
    has_waiting: bool  # whether requests waited for the model


class NodeStatus(msgspec.Struct, kw_only=True):
    time: float  # the node's clock, in seconds since 1970
    gpus: list[Gpu]
    timeline: dict[str, list[Period]] = {}  # by model
    no_snapshots: str | None = None  # what the node lacks for snapshots, and what that costs
    replica: str | None = None

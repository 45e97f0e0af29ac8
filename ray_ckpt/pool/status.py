"""What a pool reports of each model."""

import msgspec

from ray_ckpt.pool.state import State


class Status(msgspec.Struct, kw_only=True):
    name: str
    state: State
    target: State | None = None  # the state that it is changing to
    pinned: bool = False
    changed: bool = False  # it was changed while it ran, so it differs from its snapshot
    needs_restart: bool = False  # it was changed and has since ended, which lost the change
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
    problem: str | None = None  # its last failure, or why it has no snapshot
    progress: str | None = None  # how far the download or upload of its snapshot is
    replica: str | None = None  # the Ray Serve replica whose pool it is in

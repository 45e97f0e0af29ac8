"""The hooks of a snapshotted class."""

from collections.abc import Awaitable

from ray_ckpt.lifecycle.info import CheckpointInfo

_info = CheckpointInfo(origin="cold", reason="This object does not run in an engine.")


class CheckpointMixin:
    """Optional base class. Each hook may be `def` or `async def`, and works without the mixin."""

    __slots__ = ()

    @property
    def checkpoint_info(self) -> CheckpointInfo:
        """How this replica started. Final once it serves; "cold" in `__init__` and `warmup`."""
        return _info

    def warmup(self) -> Awaitable[object] | None:
        """Runs once after `__init__`. Do here what the first request would otherwise pay for."""
        return None

    def canary(self) -> object:
        """Do some real work. The result must be equal before capture and after each restore."""
        return None

    def before_snapshot(self) -> Awaitable[object] | None:
        """Close what a copy must not share, such as connections."""
        return None

    def after_restore(self) -> Awaitable[object] | None:
        """Reopen what `before_snapshot` closed. It also runs if the capture fails."""
        return None


def set_info(info: CheckpointInfo) -> None:
    global _info
    _info = info

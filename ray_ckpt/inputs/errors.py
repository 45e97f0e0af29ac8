"""The error for a capture during which an input changed. The next capture may succeed."""

from ray_ckpt.errors import CheckpointError
from ray_ckpt.front_end import FrontEnd


class InputsChanged(CheckpointError):
    """An input changed while the engine was starting, so its snapshot could be stale."""

    cause = "inputs_changed"


def changed(path: str, by_engine: bool = False) -> InputsChanged:
    """Return the error for a file that changed. `by_engine` says that the engine changed it."""
    return InputsChanged(
        f"{path} changed while the engine was starting, so a snapshot could be stale. "
        "A later start captures again.",
        fix=_advise_ignoring if by_engine else "",
    )


def _advise_ignoring(front_end: FrontEnd) -> str:
    return (
        "If initialisation changes it every time and no answer depends on that, name it in the "
        f"{front_end.spell('ignore')} option."
    )

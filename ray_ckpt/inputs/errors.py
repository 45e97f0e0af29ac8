"""The reasons for which one capture is given up, though the next may succeed."""

from ray_ckpt.errors import CheckpointError


class InputsChanged(CheckpointError):
    """Something changed under the engine as it started."""

    cause = "inputs_changed"


def changed(path: str, by_engine: bool = False) -> InputsChanged:
    advice = (
        " If initialisation changes it every time and no answer depends on that, name it in "
        "ignore= or --snapshot-ignore."
    )
    return InputsChanged(
        f"{path} changed while the engine was starting, so a snapshot could be stale. "
        f"A later start captures again.{advice if by_engine else ''}"
    )

"""Tells the user's own code from libraries, on the stack of a watched call."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

_STANDARD = (f"{os.path.dirname(os.__file__)}/", "<frozen ")
_OURS = ("ray_ckpt", "sglang_ext", "vllm_ext", "sitecustomize")
_PASSES_ON = ("os", "posixpath", "collections.abc")


def frames() -> Iterator[FrameType]:
    """From the innermost caller outwards, without our hooks and the methods of os.environ."""
    frame: FrameType | None = sys._getframe()
    while frame and (module(frame).startswith(__package__) or module(frame) in _PASSES_ON):
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def module(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def is_installed(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    ours = module(frame).partition(".")[0] in _OURS
    return ours or "/site-packages/" in path or "/dist-packages/" in path


def is_standard(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_STANDARD) and not is_installed(frame)


def is_own(frame: FrameType) -> bool:
    return not (is_installed(frame) or is_standard(frame))


def on_users_behalf() -> bool:
    """Whether the user's code called, directly or through the standard library, not by import."""
    for frame in frames():
        if not is_standard(frame) or frame.f_code.co_name == "<module>":
            return is_own(frame)
    return False

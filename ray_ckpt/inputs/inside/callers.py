"""Tells the user's own code from library code, on the stack of a recorded call."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType

_STANDARD = (f"{os.path.dirname(os.__file__)}/", "<frozen ")
_PROJECT = os.path.abspath(f"{__file__}/../../../..")
_OURS = tuple(f"{_PROJECT}/{package}/" for package in ("ray_ckpt", "sglang_ext", "vllm_ext"))
# These modules read a variable only on behalf of their caller.
_SKIPPED_MODULES = ("os", "posixpath", "collections", "collections.abc", "string")

_own_packages: set[str] = set()
_installed: dict[str, bool] = {}  # by file


def claim(module_name: str) -> None:
    """Treat the package of the engine's class as the user's own, even if pip has installed it."""
    from ray_ckpt.inputs import exemptions

    if exemptions.sought_by(module_name) is None:
        _own_packages.add(module_name.partition(".")[0])
        _installed.clear()


def frames() -> Iterator[FrameType]:
    """Yield the stack from the innermost caller outwards, skipping our hooks and os.environ."""
    frame: FrameType | None = sys._getframe()
    while frame and (module(frame).startswith(__package__) or module(frame) in _SKIPPED_MODULES):
        frame = frame.f_back
    while frame:
        yield frame
        frame = frame.f_back


def module(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def is_standard(path: str) -> bool:
    return path.startswith(_STANDARD) and "-packages/" not in path


def is_ours(path: str) -> bool:
    """Whether the file is part of ray-ckpt."""
    return path.startswith(_OURS)


def is_own(frame: FrameType) -> bool:
    return is_own_file(frame.f_code.co_filename)


def is_own_file(path: str) -> bool:
    """Whether the file is the user's code: not Python's, ray-ckpt's or an installed package's."""
    if is_standard(path):
        return False
    if path not in _installed:
        _installed[path] = _is_installed(path)
    return not _installed[path]


def on_users_behalf() -> bool:
    """Whether the user's code made this call, directly or through the standard library.

    A call that a standard module makes while it is being imported does not count.
    """
    for frame in frames():
        code = frame.f_code
        if not is_standard(code.co_filename) or code.co_name == "<module>":
            return is_own(frame)
    return False


def _is_installed(path: str) -> bool:
    if is_ours(path):
        return True
    for folder in ("/site-packages/", "/dist-packages/", *_target_folders(path)):
        if folder in path:
            package = path.rpartition(folder)[2].partition("/")[0].removesuffix(".py")
            return package not in _own_packages
    # vLLM and SGLang are libraries even when they run from a source checkout.
    checkouts = (getattr(sys.modules.get(name), "__path__", ()) for name in ("vllm", "sglang"))
    return any(path.startswith(f"{folder}/") for folders in checkouts for folder in folders)


def _target_folders(path: str) -> Iterator[str]:
    """The folders on sys.path above `path` that `pip install --target` has filled."""
    for folder in list(sys.path):
        if path.startswith(f"{folder}/") and folder != os.getcwd():
            # Use the import system's cached listing. A new listing would make the folder an input.
            entries = getattr(sys.path_importer_cache.get(folder), "_path_cache", ())
            if any(name.endswith(".dist-info") for name in entries):
                yield f"{folder}/"

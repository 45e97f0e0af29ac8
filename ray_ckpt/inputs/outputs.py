"""Checks the outputs that initialisation left on disk, and puts back those that are absent.

Nothing is ever overwritten. An output whose path now has other content is a miss.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from ray_ckpt.inputs import places
from ray_ckpt.inputs.change import Change, advise_ignoring
from ray_ckpt.inputs.digests import Digests
from ray_ckpt.inputs.homes import CACHES, homes
from ray_ckpt.inputs.moved_folders import Moved
from ray_ckpt.inputs.recorded import Inputs, Output
from ray_ckpt.node.owners import Owner
from ray_ckpt.snapshot.launch import Launch


def changed(inputs: Inputs, launch: Launch, moved: Moved, cache: Digests) -> Change | None:
    """Describe an output that prevents a restore, or return None."""
    for output, paths in _located(inputs, launch, moved):
        if not paths:
            made = places.shown(output.path)
            return Change(
                f"initialisation made {made} by its absolute path, and the project has moved"
            )
        if why := _difference(output, paths[0], cache):
            return Change(
                places.shown(f"{paths[0]}, which initialisation wrote, {why}"), advise_ignoring
            )
    return None


def paths_now(inputs: Inputs, launch: Launch, moved: Moved) -> list[str]:
    return [path for _, paths in _located(inputs, launch, moved) for path in paths]


def absent(inputs: Inputs, launch: Launch, moved: Moved) -> list[tuple[int, str, bool]]:
    """The outputs to put back: each one's index, its path, and whether a failure is an error."""
    return [
        (index, path, path == paths[0])
        for index, (_, paths) in enumerate(_located(inputs, launch, moved))
        for path in paths
        if not os.path.lexists(path)
    ]


def put_back(output: Output, path: str, write: Callable[[int], None], umask: int) -> None:
    """Create an output. `write` writes its content to a descriptor. Replicas may race safely."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with suppress(FileExistsError):
        if output.kind == "folder":
            os.mkdir(path, output.mode | stat.S_IRWXU)
            if output.owner:
                os.lchown(path, *output.owner)
        elif output.kind == "link":
            os.symlink(output.detail, path)
        else:
            _create(path, output.mode & ~umask, output.owner, write)


def _create(path: str, mode: int, owner: Owner | None, write: Callable[[int], None]) -> None:
    """Create a file atomically. It is linked into place, as a rename could replace another file."""
    partial = places.temporary_path_in(os.path.dirname(path))
    fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        write(fd)
        if owner:
            os.fchown(fd, *owner)
        os.link(partial, path)
    finally:
        os.close(fd)
        os.unlink(partial)


def _difference(output: Output, path: str, cache: Digests) -> str | None:
    info = places.status(path, follow=output.kind != "link")
    if info is None:
        if not output.can_put_back or os.path.lexists(path):
            return "is gone"
        folder = next(up for up in places.ancestors(path) if os.path.lexists(up))
        writable = os.path.isdir(folder) and os.access(folder, os.W_OK)
        return None if writable else f"is gone, and cannot be made in {folder}"
    if output.owner and output.kind != "log" and info.st_uid != output.owner[0]:
        return "belongs to another user now"
    if output.kind == "folder":
        return None if stat.S_ISDIR(info.st_mode) else "is no longer a folder"
    if output.kind == "link":
        same = stat.S_ISLNK(info.st_mode) and os.readlink(os.fsencode(path)) == output.detail
        return None if same else "points elsewhere"
    if output.kind == "log":
        return None
    same = stat.S_ISREG(info.st_mode) and info.st_size == output.size
    if not same or (output.size and cache.of([os.fsencode(path)]) != [output.detail]):
        return "changed"
    return None if output.may_exist else "exists now, and did not at the start of the capture"


def _located(inputs: Inputs, launch: Launch, moved: Moved) -> Iterator[tuple[Output, list[str]]]:
    """Yield each output with its paths on this node.

    The first path is where a cold start would make it. If its folder has moved, a second is the old
    path, which the restored engine may still use. There is no path if the output was made by an
    absolute path in a project that has moved, because the engine would use the old project's file.
    """
    now = homes(launch) if inputs.outputs else {}
    project = {os.path.dirname(old): os.path.dirname(new) for old, new in moved.items()}
    project[inputs.homes["cwd"]] = os.fsencode(now.get("cwd", ""))
    others = {
        inputs.homes[name]: os.fsencode(folder)
        for name, folder in now.items()
        if name not in ("cwd", "temporary")
    }
    folders = project | others
    caches = {inputs.homes[name] for name in CACHES}
    for output in inputs.outputs:
        paths = [output.path]
        if output.path.startswith(b"./"):
            paths = [os.path.join(project[inputs.homes["cwd"]], output.path[2:])]
        elif around := [old for old in folders if (output.path + b"/").startswith(old + b"/")]:
            old = max(around, key=len)
            if output.path == old:  # the home itself, which `mkdir -p` makes on its way
                paths = [folders[old]]
            elif folders[old] != old:
                remembered = [] if old in caches else paths  # a program copes with a lost cache
                new = folders[old] + output.path[len(old) :]
                paths = [new, *remembered] if old in others else []
        yield output, [launch.outside(os.fsdecode(path)).removesuffix("/.") for path in paths]

"""The owner's side of recording: turns it on, and turns its log into a snapshot's inputs."""

import contextlib
import os
import shutil
from collections.abc import Iterable

from ray_ckpt.errors import CheckpointError, EngineDied, NotCapturable
from ray_ckpt.native import library_path
from ray_ckpt.process import events, recorder
from ray_ckpt.process.survey import InputsChanged, Survey
from ray_ckpt.snapshot import modules, places, variables
from ray_ckpt.snapshot.inputs import Files, Inputs
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.snapshot.peer import Peer

__all__ = ["InputsChanged", "abandon", "collect", "environment", "hidden_file", "preload"]

_STOP = f"{recorder.__name__}:stop"


def preload() -> list[str]:
    return [library_path("trace")]


def environment(folder_inside: str) -> dict[str, str]:
    """Turns recording on. The folder must exist and serve nothing else: its removal is the end."""
    return {recorder.FOLDER_VARIABLE: folder_inside}


def collect(
    folder_outside: str, peers: Iterable[Peer], launch: Launch, mapped: Iterable[str]
) -> Inputs:
    """End the recording in every process, and take digests of all that they used.

    Raises InputsChanged if something changed since it was read: a later capture may succeed.
    """
    loaded: set[str] = set()
    for peer in peers:
        with contextlib.suppress(EngineDied):  # a process that exits logs its libraries itself
            loaded.update(map(os.fsdecode, peer.call(_STOP)))
    homes = places.homes(launch)
    log = events.Log(_take_log(folder_outside), homes["cwd"])
    if not log.began:
        raise NotCapturable(
            "What the engine reads could not be recorded, because LD_PRELOAD had no effect on "
            f"{launch.argv[0]}. Use a dynamically linked Python, without setuid or capabilities."
        )
    entries = Survey(log, launch).entries(loaded, set(mapped))
    # Ray reads hundreds of its own settings, which differ between clusters and workers.
    read = {name for name in log.names[recorder.VARIABLE] if not name.startswith("RAY_")}
    read |= log.names[recorder.OWN_VARIABLE]
    digests, unset = variables.record(read, launch)
    imported = sorted(name for name in log.names[recorder.IMPORTED] if name.isprintable())
    return Inputs(
        files=Files.pack(entries),
        modules=modules.locate(imported, launch),
        search_path=modules.search_path_inside(launch),
        programs=modules.locate_programs(_programs(log, launch), launch),
        homes={name: os.fsencode(folder) for name, folder in homes.items()},
        variables=digests,
        unset=unset,
        used_network=log.used_network,
        secret_names=sorted(
            name
            for name, value in launch.env.items()
            if value and variables.is_credential(name) and not value.startswith("/")
        ),
    )


def abandon(folder_outside: str, peers: Iterable[Peer]) -> None:
    """End the recording in an engine that goes on without a snapshot. Safe after `collect`."""
    with contextlib.suppress(NotCapturable):
        _take_log(folder_outside)
    for peer in peers:
        with contextlib.suppress(CheckpointError):
            peer.call(_STOP)


def hidden_file(folder_outside: str, launch: Launch, temporary: str) -> str | None:
    """A file of the host that the engine missed, having its own /dev/shm and `temporary` folder."""
    import tempfile

    try:
        with open(f"{folder_outside}/log", "rb") as file:
            log = events.Log(file.read(), launch.cwd)
    except OSError:
        return None
    noise = places.Noise(launch)
    for path, history in reversed(log.paths.items()):
        if not path.startswith("/dev/shm/") or any(event.type for event in history.events):
            continue
        if path.startswith(f"{temporary}/"):
            if noise(path := tempfile.gettempdir() + path.removeprefix(temporary)):
                continue
        elif os.path.dirname(path) != "/dev/shm":
            continue
        if os.path.exists(path):
            return path
    return None


def _programs(log: events.Log, launch: Launch) -> list[str]:
    """The names that were looked up along PATH, by execvp or folder by folder."""
    folders = set(map(launch.inside, modules.program_path(launch)))
    tried = {os.path.basename(path) for path in log.paths if os.path.dirname(path) in folders}
    # An interpreter looks around its own folder, which is often on PATH.
    names = {name for name in tried if not name.startswith(("python", "pyvenv", "pybuilddir"))}
    return sorted(filter(str.isprintable, names | log.names[events.PROGRAM]))


def _take_log(folder: str) -> bytes:
    ended = f"{folder.rstrip('/')}.ended"
    try:
        os.rename(folder, ended)
        if os.path.exists(f"{ended}/lost"):
            raise NotCapturable(
                "The record of what the engine read is incomplete, because it ran out of file "
                "descriptors or /dev/shm was full. Raise `ulimit -n`, or free some memory."
            )
        with open(f"{ended}/log", "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""
    finally:
        shutil.rmtree(ended, ignore_errors=True)

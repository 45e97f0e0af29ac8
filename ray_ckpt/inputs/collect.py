"""The owner's side of recording: turns it on, and turns its log into a snapshot's inputs."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence

import msgspec
import xxhash

from ray_ckpt.errors import CheckpointError, EngineDied, NotCapturable
from ray_ckpt.inputs import events, facts, modules, variables, witness
from ray_ckpt.inputs.classify import Classifier
from ray_ckpt.inputs.homes import homes
from ray_ckpt.inputs.inside import log as python_log
from ray_ckpt.inputs.inside import recorder
from ray_ckpt.inputs.recorded import Entry, Files, Inputs, Kind
from ray_ckpt.native import library_path
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.launch import Launch


def preload() -> list[str]:
    return [library_path("trace")]


def environment(folder_inside: str) -> dict[str, str]:
    """Turns recording on. The folder must exist and serve nothing else: its removal is the end."""
    return {python_log.FOLDER_VARIABLE: folder_inside}


def stop(peers: Iterable[Peer]) -> set[str]:
    """End the recording in every Python process. Returns the libraries that they have loaded."""
    loaded: set[str] = set()
    for peer in peers:
        with contextlib.suppress(EngineDied):  # a process that exits logs its libraries itself
            loaded.update(map(os.fsdecode, peer.call(recorder.stop)))
    return loaded


def collect(
    folder_outside: str,
    launch: Launch,
    *,
    loaded: set[str],
    mapped: Iterable[str],
    opened: Sequence[witness.Opened] | str = (),
    private: events.PrivateShm | None = None,
    only_python: bool = True,
) -> Inputs:
    """End the recording, and take digests of all that the engine used.

    `opened` has the files that the kernel saw opened, or says why it could not tell.
    Raises InputsChanged if something changed since it was read: a later capture may succeed.
    """
    known = homes(launch)
    with _ended(folder_outside) as (data, copies):
        log = events.Log(data, known["cwd"], private)
        if not log.began:
            raise NotCapturable(
                "What the engine reads could not be recorded, because LD_PRELOAD had no effect on "
                f"{launch.argv[0]}. Use a dynamically linked Python, without setuid or "
                "capabilities."
            )
        if not isinstance(opened, str):
            witness.add(log, opened, os.listdir(copies), launch)
        paths = Classifier(log, launch, copies)
        paths.run(loaded, set(mapped))
    read, own = log.names[python_log.VARIABLE], log.names[python_log.OWN_VARIABLE]
    if not launch.is_command:
        read |= _expanded(log, launch)
    used, unused = variables.record(read, own, log.settings, launch)
    # Only a process itself can change its umask, and we run code in none but Python's.
    own_facts = log.names[python_log.OWN_FACT] | (set() if only_python else {"umask"})
    asked, unasked = facts.record(log.names[python_log.FACT], own_facts, launch)
    entries = sorted(paths.entries)
    imported = sorted(name for name in log.names[python_log.IMPORTED] if name.isprintable())
    static = isinstance(opened, str) and witness.static_program(log, launch)
    inputs = Inputs(
        files=Files.pack(entries),
        modules=modules.locate(imported, launch),
        search_path=modules.search_path_inside(launch),
        programs=modules.locate_programs(_programs(log, launch), launch),
        homes={name: os.fsencode(folder) for name, folder in known.items()},
        variables=used,
        facts=asked,
        outputs=[paths.outputs[path] for path in sorted(paths.outputs)],  # folders come first
        excluded=[*unused, *unasked, *paths.excluded.values()],
        used_network=log.used_network,
        secret_names=sorted(
            name
            for name, value in launch.env.items()
            if value and variables.looks_secret(name) and not value.startswith("/")
        ),
        unwatched=f"{static}, which is linked statically, and {opened}" if static else None,
    )
    return msgspec.structs.replace(inputs, digest=_digest(inputs, entries, log.temporary_names))


def abandon(folder_outside: str, peers: Iterable[Peer]) -> None:
    """End the recording in an engine that goes on without a snapshot. Safe after `collect`."""
    with contextlib.suppress(NotCapturable), _ended(folder_outside):
        pass
    for peer in peers:
        with contextlib.suppress(CheckpointError):
            peer.call(recorder.stop)


def _digest(inputs: Inputs, entries: list[Entry], temporary: set[bytes]) -> str:
    """Without what differs between equal starts: unrelated files, and random temporary names."""
    files = [it for it in entries if it.kind != Kind.NEIGHBOURS and it.path not in temporary]
    parts = inputs.modules, inputs.programs, inputs.homes, inputs.variables, inputs.facts
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode((files, inputs.outputs, *parts)))


def _expanded(log: events.Log, launch: Launch) -> set[str]:
    """What a shell may take from its own copy of the environment.

    Not every word after a "$": that may be the end of a password.
    """
    words = (word for _, text in log.arguments for word in re.findall(r"\$\{?(\w+)", text))
    return {word for word in words if word in launch.env or word.isupper()}


def _programs(log: events.Log, launch: Launch) -> list[str]:
    """The names that were looked up along PATH, by execvp or folder by folder."""
    folders = set(map(launch.inside, modules.program_path(launch)))
    tried = {os.path.basename(path) for path in log.paths if os.path.dirname(path) in folders}
    # An interpreter looks around its own folder, which is often on PATH.
    names = {name for name in tried if not name.startswith(("python", "pyvenv", "pybuilddir"))}
    return sorted(filter(str.isprintable, names | log.names[events.PROGRAM]))


@contextlib.contextmanager
def _ended(folder: str) -> Iterator[tuple[bytes, str]]:
    """The log, and the folder that it is in. Renaming that folder ends the recording."""
    ended, data = f"{folder.rstrip('/')}.ended", b""
    try:
        with contextlib.suppress(FileNotFoundError):
            os.rename(folder, ended)
            with open(f"{ended}/log", "rb") as file:
                data = file.read()
        if os.path.exists(f"{ended}/lost"):
            raise NotCapturable(
                "The record of what the engine read is incomplete, because it ran out of file "
                "descriptors or /dev/shm was full. Raise `ulimit -n`, or free some memory."
            )
        yield data, ended
    finally:
        shutil.rmtree(ended, ignore_errors=True)

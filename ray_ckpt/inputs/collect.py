"""The owner's part of recording: turns it on, and makes a snapshot's inputs from the log."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ray_ckpt.errors import CheckpointError, EngineDied, NotCapturable
from ray_ckpt.inputs import (
    events,
    exemptions,
    facts,
    modules,
    network,
    pickled_sources,
    places,
    renewal,
    revisions,
    variables,
    verdicts,
    witness,
)
from ray_ckpt.inputs.classify import Classifier
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.homes import cache_prefixes, homes
from ray_ckpt.inputs.inside import log as python_log
from ray_ckpt.inputs.inside import recorder
from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.inputs.mentions import Mentions
from ray_ckpt.inputs.necessity import Necessity
from ray_ckpt.inputs.programs import Programs
from ray_ckpt.inputs.recorded import Files, Inputs, Kind
from ray_ckpt.native import library_path
from ray_ckpt.rpc.peer import Peer
from ray_ckpt.snapshot.launch import Launch

_HUB_TOKEN = "the hub's client reads it anew for each request"


class Collected(NamedTuple):
    inputs: Inputs
    unseen: list[str]  # descriptions of the data sources whose changes a check could not detect


def preload() -> list[str]:
    return [library_path("trace")]


def environment(folder_inside: str) -> dict[str, str]:
    """The variables that turn recording on. Recording ends when the folder is removed.

    The folder must exist, and must be used for nothing else.
    """
    return {python_log.FOLDER_VARIABLE: folder_inside}


def stop(peers: Iterable[Peer]) -> set[str]:
    """End the recording in every Python process. Returns the libraries that they have loaded."""
    loaded: set[str] = set()
    for peer in peers:
        with contextlib.suppress(EngineDied):  # a process that exits logs its libraries itself
            loaded.update(map(os.fsdecode, peer.call(recorder.loaded_libraries)))
            peer.call(recorder.stop)
    return loaded


def servers_so_far(folder_outside: str, launch: Launch) -> list[str]:
    """The servers that the engine has connected to so far. The recording goes on."""
    log = events.Log(_read_log(folder_outside), launch.cwd, only=events.ABOUT_SERVERS)
    return network.servers(log, launch)


def collect(
    folder_outside: str,
    launch: Launch,
    *,
    loaded: set[str],
    mapped: Iterable[str],
    opened: Sequence[witness.Opened] | str = (),
    private: events.PrivateShm | None = None,
    only_python: bool = True,
    sent_packets: int | None = None,
) -> Collected:
    """End the recording, and return the inputs, with the digests of all files that were used.

    `loaded` has the libraries that the engine loaded, and `mapped` the files that it maps. `opened`
    has the files that the kernel saw opened, or says why the kernel could not tell. `only_python`
    says that every process of the engine is Python. `sent_packets` counts the packets that left the
    engine's private network, if it has one.

    Raises InputsChanged if something changed after it was read. A later capture may succeed.
    """
    known = homes(launch)
    with _end_recording(folder_outside) as (data, copies):
        log = events.Log(data, known["cwd"], private)
        if not log.began:
            raise NotCapturable(
                "What the engine reads could not be recorded, because LD_PRELOAD had no effect on "
                f"{launch.argv[0]}.",
                fix="Use a dynamically linked Python, without setuid or capabilities.",
            )
        if not isinstance(opened, str):
            witness.add(log, opened, os.listdir(copies), launch)
        pickled_sources.add_as_modules(log, launch)
        exclusions = Exclusions(launch)
        programs = Programs(log, launch, exclusions)
        mentions = Mentions(log, launch, exclusions)
        necessity = Necessity(log, launch, programs)
        overrides = _exemption_overrides(log, launch, mentions)
        paths = Classifier(log, launch, copies, exclusions, necessity, overrides)
        paths.run(loaded, set(mapped))
    reads = _variable_reads(log, programs, mentions, launch, loaded, only_python)
    used, unused = variables.record(reads, launch)
    # Only a process itself can change its umask, and a restore runs our code only in Python
    # processes. So with any other process, the umask is an input.
    own_facts = log.names[python_log.OWN_FACT] | (set() if only_python else {"umask"})
    # The host name is no input if the code only prints it, or wants another field of uname.
    if not log.names[python_log.USED_HOST_NAME]:
        own_facts.discard(facts.HOST_NAME)
    if not all(run.is_recorded_python for run in log.runs) and mentions.ask_for_host_name():
        own_facts.add(facts.HOST_NAME)
    refs = [it for it, history in log.paths.items() if "/refs/" in it and history.of(events.READ)]
    followed, unfollowed = revisions.record(log.names[python_log.REVISION], refs, launch)
    entries = sorted(paths.entries)
    imported = sorted(name for name in log.names[python_log.IMPORTED] if name.isprintable())
    inputs = Inputs(
        files=Files.pack(entries),
        modules=modules.locate(imported, launch),
        search_path=modules.search_path_inside(launch),
        programs=modules.locate_programs(_programs_on_path(log, launch), launch),
        homes={name: os.fsencode(folder) for name, folder in known.items()},
        variables=used,
        facts=facts.record(log.names[python_log.FACT], own_facts, launch),
        # a folder precedes its files
        outputs=[paths.outputs[path] for path in sorted(paths.outputs)],
        excluded=[*unused, *paths.excluded.values()],
        revisions=followed,
        kept_paths=_kept_paths(log, launch, exclusions, mentions),
    )
    inputs = verdicts.with_verdicts(inputs, launch)
    unseen = [*network.servers(log, launch), *unfollowed]
    unseen += network.unseen_servers(log, programs, sent_packets)
    if isinstance(opened, str):
        unseen += [f"the files that {path} read, since {opened}" for path in programs.opaque]
    # Unrelated files and random temporary names differ between equivalent starts, so they are left
    # out of the digest by which equivalent snapshots are recognised.
    temporary = log.temporary_names
    lasting = [it for it in entries if it.kind != Kind.NEIGHBOURS and it.path not in temporary]
    return Collected(renewal.with_digest(inputs, lasting), unseen)


def without_renewed(
    inputs: Inputs, folder_outside: str, launch: Launch, private: events.PrivateShm | None = None
) -> Inputs:
    """End the recording of a copy's `after_restore`, and drop the inputs that it read again."""
    with _end_recording(folder_outside) as (data, _):
        if launch.is_command:  # it has no after_restore, so what it reads now replaces nothing
            return inputs
        return renewal.without_renewed(inputs, events.Log(data, homes(launch)["cwd"], private))


def abandon(folder_outside: str, peers: Iterable[Peer]) -> None:
    """End the recording in an engine that goes on without a snapshot. Safe after `collect`."""
    with contextlib.suppress(NotCapturable), _end_recording(folder_outside):
        pass
    for peer in peers:
        with contextlib.suppress(CheckpointError):
            peer.call(recorder.stop)


def _variable_reads(
    log: events.Log,
    programs: Programs,
    mentions: Mentions,
    launch: Launch,
    loaded: set[str],
    only_python: bool,
) -> variables.Reads:
    scanners = log.names[python_log.SCANNED] | programs.scanners(loaded)
    was_scanned = any(exemptions.sought_by(scanner) is None for scanner in scanners)
    if not was_scanned and (
        not only_python or (launch.is_command and not programs.began_as_python())
    ):
        # A restore cannot give all processes the variables that a cold start would give them.
        scanners.add("a program that is not Python")
        was_scanned = True
    by_user = log.names[python_log.OWN_VARIABLE] | (log.names[python_log.KEPT_NAME] & {*launch.env})
    by_user |= mentions.in_arguments() | mentions.variables(was_scanned)
    by_libraries = log.names[python_log.VARIABLE] | log.names[python_log.REWRITTEN]
    by_libraries |= programs.variables_of_python_startup()
    words = log.names[python_log.WORD]
    return variables.Reads(by_libraries, by_user, log.settings, scanners, words)


def _exemption_overrides(
    log: events.Log, launch: Launch, mentions: Mentions
) -> dict[str, str | None]:
    """Exceptions to the table of exemptions. Each path maps to a reason, or None for an input.

    A host file such as /etc/hosts is an input if the user's code or files name it. The hub's token
    file is exempt if only the hub's client used the token.
    """
    of_host = {path for path in exemptions.names("path", exemptions.HOST) if path in log.paths}
    of_host = {path for path in of_host if path.startswith(("/etc/", "/var/lib/"))}
    named = mentions.quoted(of_host) | (of_host & log.names[python_log.KEPT_NAME])
    overrides: dict[str, str | None] = dict.fromkeys(named)
    read = log.names[python_log.VARIABLE] | log.names[python_log.OWN_VARIABLE]
    if log.names[python_log.HUB_TOKEN] and "HF_TOKEN" not in read:
        token = launch.env.get("HF_TOKEN_PATH") or f"{homes(launch)['hugging face']}/token"
        overrides[os.path.normpath(token)] = _HUB_TOKEN
    return overrides


def _kept_paths(
    log: events.Log, launch: Launch, exclusions: Exclusions, mentions: Mentions
) -> list[bytes]:
    """The paths kept in the user's objects that would be out of date if their folder moved."""
    caches = cache_prefixes(launch)  # a program copes with a cache that has moved
    prefixes = tuple(f"{folder}/" for folder in modules.movable_folders(launch))
    paths = {
        path
        for path in map(stable, log.names[python_log.KEPT_PATH])
        if f"{path}/".startswith(prefixes)
        and not f"{path}/".startswith(caches)
        and not (places.in_hub(path) or exclusions.why(path) or places.is_software(path, launch))
    }
    return sorted(map(os.fsencode, paths - mentions.quoted(paths)))


def _programs_on_path(log: events.Log, launch: Launch) -> list[str]:
    """The names of the programs that were looked up on PATH, by execvp or folder by folder."""
    folders = set(map(launch.inside, modules.program_path(launch)))
    tried = {os.path.basename(path) for path in log.paths if os.path.dirname(path) in folders}
    # A starting Python looks for files in its own folder, which is often on PATH.
    names = {name for name in tried if not name.startswith(("python", "pyvenv", "pybuilddir"))}
    return sorted(filter(str.isprintable, names | log.names[events.PROGRAM]))


def _read_log(folder: str) -> bytes:
    with contextlib.suppress(FileNotFoundError), open(f"{folder}/log", "rb") as file:
        return file.read()
    return b""


@contextlib.contextmanager
def _end_recording(folder: str) -> Iterator[tuple[bytes, str]]:
    """End the recording by renaming its folder. Yields the log and the folder's new path."""
    ended = f"{folder.rstrip('/')}.ended"
    data = b""
    try:
        with contextlib.suppress(FileNotFoundError):
            os.rename(folder, ended)
            data = _read_log(ended)
        if os.path.exists(f"{ended}/lost"):
            raise NotCapturable(
                "The record of what the engine read is incomplete, because it ran out of file "
                "descriptors or /dev/shm was full.",
                fix="Raise `ulimit -n`, or free some memory.",
            )
        yield data, ended
    finally:
        shutil.rmtree(ended, ignore_errors=True)

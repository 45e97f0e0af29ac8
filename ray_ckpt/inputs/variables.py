"""Decides which environment variables are inputs, and checks them.

A variable counts if it was read by name. If unknown code scanned the whole environment, every
variable counts. exemptions.py has the exceptions, and command_variables.py narrows them.
"""

import fnmatch
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ray_ckpt.inputs import command_variables, exemptions, kubelet
from ray_ckpt.inputs.change import Change, abridged, advise_ignoring, advise_rereading
from ray_ckpt.inputs.inside import log
from ray_ckpt.inputs.recorded import IGNORED, NOTHING, Excluded, Variables
from ray_ckpt.snapshot.launch import Launch

# Variables with these prefixes always count, because the C library and GPU libraries read them in
# ways that are not recorded.
_LIBRARIES = """
    CUDA CUBLAS CUBLASLT CUDNN NCCL TORCH PYTORCH TORCHINDUCTOR TORCHDYNAMO TRITON FLASHINFER SGLANG
    SGL VLLM OMP GOMP KMP MKL OPENBLAS MALLOC LC
"""
_ALWAYS_PREFIXES = tuple(f"{prefix}_" for prefix in _LIBRARIES.split())
_ALWAYS = {
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES"),
    *("TZ", "TZDIR", "LANG", "LANGUAGE", "LOCPATH"),
}


class Reads(NamedTuple):
    """The ways in which initialisation read the environment."""

    by_libraries: Collection[str]
    by_user: Collection[str]  # the names that the user's code read, or the user's files mention
    settings: Iterable[tuple[str, str]]  # as in Variables
    scanners: Iterable[str]  # Python modules and programs
    words: Iterable[str]  # as in Variables


def _selection(reads: Reads, launch: Launch) -> Variables:
    """What the scans and the settings classes select. No single variable is filled in yet."""
    sought = {scanner: exemptions.sought_by(scanner) for scanner in reads.scanners}
    unknown = sorted(scanner for scanner, patterns in sought.items() if patterns is None)
    return Variables(
        digests={},
        unset=[],
        settings=sorted({(name.lower(), delimiter.lower()) for name, delimiter in reads.settings}),
        patterns=sorted({pattern for patterns in sought.values() for pattern in patterns or ()}),
        scanner=unknown[0] if unknown else "",
        words=sorted(word for word in reads.words if _may_select(word, launch)) if unknown else [],
    )


def record(reads: Reads, launch: Launch) -> tuple[Variables, list[Excluded]]:
    variables = _selection(reads, launch)
    excluded = []
    for name in sorted(filter(str.isprintable, {*reads.by_libraries, *reads.by_user, *launch.env})):
        by_user = name in reads.by_user or _is_selected(name, variables)
        by_name = by_user or name in reads.by_libraries
        if not (by_name or variables.scanner or _is_sought(name, variables)):
            continue
        if why := _why_exempt(name, variables, launch, by_name=by_name, by_user=by_user):
            if why == IGNORED or name in launch.env:
                value = digest(name, launch) if why == IGNORED and by_name else b""
                excluded.append(Excluded("variable", os.fsencode(name), why, value))
        elif name not in launch.env:
            variables.unset.append(name)
        else:
            variables.digests[name] = digest(name, launch)
            if not (by_name or _is_sought(name, variables)):
                variables.only_scanned.append(name)
    return variables, excluded


def changes(variables: Variables, launch: Launch) -> Iterator[Change]:
    found = dict(_differences(variables, launch))
    if not launch.is_command:
        for name, how in found.items():
            yield _change(name, how, variables)
    elif found:
        yield _change_for_command(found, variables)


def _differences(variables: Variables, launch: Launch) -> Iterator[tuple[str, str]]:
    """Yield the name of each variable that counts and differs, and how it differs."""
    for name, recorded in variables.digests.items():
        if name not in launch.env:
            yield name, "is no longer set"
        elif digest(name, launch) != recorded:
            yield name, "changed"
    unset = set(variables.unset)
    for name in sorted(launch.env.keys() - variables.digests.keys() - set(variables.renewed)):
        if name in unset:
            yield name, "is now set"
            continue
        selected = _is_selected(name, variables)
        counts = variables.scanner or selected or _is_sought(name, variables)
        if not (counts and name.isprintable()):
            continue
        if not _why_exempt(name, variables, launch, by_name=selected, by_user=selected):
            yield name, "is now set"


def read_too_early(
    events: Collection[tuple[bytes, str, str]],
    differing: Iterable[str],
    checked: Variables,
    launch: Launch,
) -> Iterator[str]:
    """Yield each `differing` variable that these events would have made an input at the capture.

    `events` are the reads that a restored copy made before it had the new launch's variables.
    A child process that it started meanwhile counts as having read all of them.
    `checked` are the snapshot's variables, which the lookup has already compared.
    """
    # A command whose variables all count may keep the old values of the exempt ones in any case.
    was_exposed = (log.EXPOSED, "", "") in events and not (launch.is_command and checked.scanner)
    reads = Reads(
        by_libraries={name for kind, name, _ in events if kind == log.VARIABLE},
        by_user={name for kind, name, _ in events if kind == log.OWN_VARIABLE},
        settings=[(name, delimiter) for kind, name, delimiter in events if kind == log.SETTING],
        scanners=[name for kind, name, _ in events if kind == log.SCANNED],
        words=(),
    )
    early = _selection(reads, launch)
    is_first_scan = early.scanner and not checked.scanner
    accounted_for = {*checked.digests, *checked.unset, *checked.renewed}
    for name in sorted(differing):
        if was_exposed and _matters_if_exposed(name, launch):
            yield name
            continue
        by_user = name in reads.by_user or _is_selected(name, early)
        by_name = by_user or name in reads.by_libraries
        was_read = by_name or is_first_scan or _is_sought(name, early)
        if not was_read or name in accounted_for or _is_sought(name, checked):
            continue
        if not _why_exempt(name, early, launch, by_name=by_name, by_user=by_user):
            yield name


def _matters_if_exposed(name: str, launch: Launch) -> bool:
    """Whether an old value could mislead code that we know nothing about, such as a new child.

    That code may be the user's, and may read even a variable that is exempt for libraries.
    """
    if name == "LD_PRELOAD":  # it differs only by our own libraries, since the lookup compared it
        return False
    is_exempt = exemptions.reason_for("variable", name) in (exemptions.OURS, exemptions.TERMINAL)
    return not (is_exempt or is_ignored(name, launch.ignore))


def is_per_replica(name: str) -> bool:
    """Whether replicas may differ in this variable: a credential, or one such as POD_NAME."""
    from ray_ckpt.inputs import credentials

    reason = exemptions.reason_for_variable(name)
    return credentials.is_variable(name) or reason not in (None, exemptions.FOLDER)


def is_ignored(name: str, ignore: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in ignore)


def is_setting(name: str, settings: Iterable[tuple[str, str]]) -> bool:
    """Whether a field of a settings class reads this variable. `settings` are as in Variables."""
    name = name.lower()
    return any(
        name == field.lower()
        or delimiter == "*"
        or (delimiter and name.startswith(field.lower() + delimiter))
        for field, delimiter in settings
    )


def digest(name: str, launch: Launch) -> bytes:
    if name not in launch.env:
        return NOTHING
    value = ":".join(map(launch.inside, launch.env[name].split(":")))
    return hashlib.sha256(os.fsencode(f"{name}={value}")).digest()[:16]


def _change(name: str, how: str, variables: Variables) -> Change:
    text = f"the environment variable {name} {how}"
    if _is_only_scanned(name, variables):
        why = f"It counts because {variables.scanner} went through the whole environment"
        return Change(f"{text}. {why}", advise_ignoring, per_replica=True)
    if is_per_replica(name):
        return Change(text, advise_rereading, per_replica=True)
    return Change(text, advise_ignoring if how == "changed" else "")


def _change_for_command(found: dict[str, str], variables: Variables) -> Change:
    """Describe all differences in one short text, since a shell and a service differ in dozens.

    The change is never `per_replica`, because a variable may be all that chooses the model.
    """
    first, *others = sorted(found, key=lambda name: _is_only_scanned(name, variables))
    text = f"the environment variable {first} {found[first]}"
    if others:
        text += f", and these differ too: {abridged(others, ', ')}"
    if _is_only_scanned(first, variables):
        text += f". Every variable counts because {variables.scanner} may use any of them"
    return Change(text, advise_ignoring)


def _is_only_scanned(name: str, variables: Variables) -> bool:
    """Whether a variable that counts does so only because of `variables.scanner`."""
    if name in variables.digests:
        return name in variables.only_scanned
    is_known = name in variables.unset or _is_selected(name, variables)
    return not (is_known or _is_sought(name, variables))


def _why_exempt(
    name: str, variables: Variables, launch: Launch, *, by_name: bool, by_user: bool
) -> str | None:
    if is_ignored(name, launch.ignore):
        return IGNORED
    reason = exemptions.reason_for("variable", name)
    if by_user:
        return reason if reason == exemptions.OURS else None
    if launch.is_command:
        all_count = bool(variables.scanner)
        return command_variables.why_exempt(name, launch, by_name=by_name, all_count=all_count)
    if reason or by_name:
        return reason
    if kubelet.is_service_variable(name, launch.env):
        return exemptions.REPLICA
    return exemptions.reason_for("scanned variable", name)


def _is_sought(name: str, variables: Variables) -> bool:
    """Whether the variable always counts, or a known library scans the environment for it."""
    if name in _ALWAYS or name.startswith(_ALWAYS_PREFIXES):
        return True
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in variables.patterns)


def _is_selected(name: str, variables: Variables) -> bool:
    """Whether the user's settings classes, or a scan in the user's code, would pick it out."""
    if is_setting(name, variables.settings):
        return True
    return any(_matches(name, word) for word in variables.words)


def _matches(name: str, word: str) -> bool:
    """A word may be a whole name, a prefix such as "APP_" or "APP", or a suffix such as "_HOST"."""
    is_prefix = f"{name}_".startswith(f"{word.rstrip('_')}_")
    return is_prefix or ("_" in word and name.endswith(f"_{word.lstrip('_')}"))


def _may_select(word: str, launch: Launch) -> bool:
    """Whether a constant could select a variable. Others may be secrets, and are not stored."""
    return "_" in word or any(_matches(name, word) for name in launch.env)

"""Removes from the inputs the credentials and per-replica values that `after_restore` reads again.

Such an input is "renewable", and once a copy has read it again it is "renewed".
"""

import os

import msgspec
import xxhash
from msgspec.structs import replace

from ray_ckpt.inputs import credentials, events, facts, variables
from ray_ckpt.inputs.events import Log
from ray_ckpt.inputs.inside import log as python_log
from ray_ckpt.inputs.recorded import FileInput, Files, Inputs, Kind

_DIGITS = 32  # the length of each half of Inputs.digest


def without_renewed(inputs: Inputs, log: Log) -> Inputs:
    """The inputs without those that were renewed. `log` has what a copy's `after_restore` read.

    Other inputs stay even if it read them too, because the model may have been built from them.
    """
    read = log.names[python_log.VARIABLE] | log.names[python_log.OWN_VARIABLE]
    read |= {name for name in inputs.variables.digests if variables.is_setting(name, log.settings)}
    names = set(filter(variables.is_per_replica, read))
    paths = {
        os.fsencode(path)
        for path, history in log.paths.items()
        if credentials.is_file(path) and history.of(*events.READS, events.MISSED)
    }
    entries = [entry for entry in inputs.files if _absolute(entry.path, inputs) not in paths]
    known = inputs.variables
    renewed = replace(
        inputs,
        files=Files.pack(entries),
        variables=replace(
            known,
            digests={name: it for name, it in known.digests.items() if name not in names},
            unset=[name for name in known.unset if name not in names],
            renewed=sorted(names),
        ),
        facts={
            name: value
            for name, value in inputs.facts.items()
            if not (facts.is_renewable(name) and name in log.names[python_log.OWN_FACT])
        },
        excluded=[
            item
            for item in inputs.excluded
            if os.fsdecode(item.name) not in read
            and os.fsdecode(_absolute(item.name, inputs)) not in log.paths
        ],
    )
    lasting = inputs.digest[:_DIGITS]
    return replace(renewed, digest=lasting + _digest_of_renewable(renewed, entries))


def with_digest(inputs: Inputs, entries: list[FileInput]) -> Inputs:
    """Set Inputs.digest. Renewable inputs affect only its second half, which can be replaced."""
    files = [entry for entry in entries if not _is_credential(entry)]
    known = inputs.variables
    lasting = {name: it for name, it in known.digests.items() if not variables.is_per_replica(name)}
    unset = [name for name in known.unset if not variables.is_per_replica(name)]
    other_facts = {name: it for name, it in inputs.facts.items() if not facts.is_renewable(name)}
    digest = _digest(
        files,
        replace(known, digests=lasting, unset=unset, only_scanned=[]),
        other_facts,
        *(inputs.outputs, inputs.modules, inputs.programs, inputs.homes),
        *(inputs.revisions, inputs.kept_paths),
    )
    return replace(inputs, digest=digest + _digest_of_renewable(inputs, entries))


def _digest_of_renewable(inputs: Inputs, entries: list[FileInput]) -> str:
    files = [it for it in entries if _is_credential(it) and it.kind != Kind.NEIGHBOURS]
    return _digest(files, inputs.variables.digests, inputs.variables.unset, inputs.facts)


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(parts))


def _is_credential(entry: FileInput) -> bool:
    return credentials.is_file(os.fsdecode(entry.path))


def _absolute(path: bytes, inputs: Inputs) -> bytes:
    return os.path.join(inputs.homes["cwd"], path[2:]) if path.startswith(b"./") else path

"""Finds the variables and paths that the text of the user's own files and arguments mentions.

A template, a .env file or a script says in its text which variables it takes. An exempt variable,
such as POD_NAME, is an input if one of them names it.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from ray_ckpt.inputs import events, exemptions, places
from ray_ckpt.inputs.digests import REGULAR
from ray_ckpt.inputs.events import Log
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.inside import log as python_log
from ray_ckpt.inputs.own_code import is_own_code
from ray_ckpt.snapshot.launch import Launch

_LARGEST_TEXT = 1 << 20
_LARGEST_PROGRAM = 128 << 20
_VOCABULARY = r"(tokenizer|vocab|merges|tokens)[^/]*$"  # these contain any word, but as plain data
_EXPANDED = rb"\$\{?(?:\w+[.:])*(\w+)"  # $NAME, ${NAME} and ${oc.env:NAME}
# As in env["NAME"], env.NAME, {{ NAME }} and const {OTHER, NAME} = process.env.
_REFERRED_TO = rb"""(?:["'`.(]|[{,]\s*)([A-Z][A-Z0-9_]{2,})\b"""
_INTERPOLATED = rb"%\((\w+)\)s"  # by configparser, which ignores the letter case
_STRING = rb"""["']([A-Z][A-Z0-9_]{2,})["']"""  # as in click's envvar="PORT"
# the recorder logs these reads itself
_LOOKUP = rb"""(environ(\[|\.\w+\()|getenv\()\s*["']\w+["']"""
_PRINTED = rb"(?m)^[ \t]*(echo|printf) [^>|;&\n]*$"
_HOST_NAME = rb"(\$\(|`)hostname\b|\bhostname\(\)"
_IN_PROGRAM = rb"[A-Z][A-Z0-9_]{2,}"  # what may be a variable's name in a compiled program
# GPU libraries that are linked into a program read these, so finding them in it proves nothing.
_READ_BY_LIBRARIES = ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


class Mentions:
    def __init__(self, log: Log, launch: Launch, exclusions: Exclusions) -> None:
        self._log = log
        self._launch = launch
        words = [text for _, text in log.arguments]
        if launch.is_command:
            words += launch.argv[1:]
        self._arguments = os.fsencode("\n".join(words))
        self._files = [
            path
            for path, history in log.paths.items()
            if any(event.type == REGULAR for event in history.of(*events.READS))
            and not (places.is_software(path, launch) or places.in_hub(path) or is_own_code(path))
            and not (
                exclusions.is_exempt_location(os.path.normpath(path))
                or re.search(_VOCABULARY, path)
            )
        ]

    def in_arguments(self) -> set[str]:
        """The variables that the arguments name as $NAME, which a shell expands without getenv.

        A word counts only if it is set or is in capitals. Any other may be the end of a password.
        """
        words = map(os.fsdecode, re.findall(_EXPANDED, self._arguments))
        return {word for word in words if word in self._launch.env or word.isupper()}

    def variables(self, was_scanned: bool) -> set[str]:
        """The exempt variables that the user's files name, and that the engine may have read."""
        found: set[str] = set()
        for path, text in self._texts(with_programs=was_scanned):
            if text.startswith(b"\x7fELF"):
                words = map(os.fsdecode, set(re.findall(_IN_PROGRAM, text)))
                found.update(filter(_identifies_replica, words))
                continue
            if path.endswith(".py"):
                found.update(map(os.fsdecode, re.findall(_STRING, re.sub(_LOOKUP, b"", text))))
            else:
                found.update(map(os.fsdecode, re.findall(_EXPANDED, text)))
            if was_scanned:
                found.update(map(os.fsdecode, re.findall(_REFERRED_TO, text)))
                found.update(os.fsdecode(it).upper() for it in re.findall(_INTERPOLATED, text))
        read = self._log.names[python_log.VARIABLE]
        # Kubernetes sets NAME_PORT for a Service, which may be created after the capture.
        exempt = (it for it in found if exemptions.reason_for_variable(it) or it.endswith("_PORT"))
        return {name for name in exempt if was_scanned or name in read}

    def ask_for_host_name(self) -> bool:
        """Whether a script or an argument asks for the host name. The recorder covers Python."""
        scripts = (it for path, it in self._texts(with_programs=False) if not path.endswith(".py"))
        return any(re.search(_HOST_NAME, text) for text in (self._arguments, *scripts))

    def quoted(self, paths: set[str]) -> set[str]:
        """Those of `paths` that appear in full in the user's files or arguments."""
        found = set()
        for _, text in [("", self._arguments), *self._texts(with_programs=False)] if paths else ():
            words = map(os.fsdecode, re.findall(rb"(?<![\w./}])/[^\s\"',;)]+", text))
            found |= paths.intersection(words)
        return found

    def _texts(self, with_programs: bool) -> Iterator[tuple[str, bytes]]:
        """Yield the path and content of the user's text files, and optionally compiled programs."""
        for path in self._files:
            is_program = self._log.paths[path].of(events.RAN) and not places.is_library(path)
            limit = _LARGEST_PROGRAM if is_program and with_programs else _LARGEST_TEXT
            with suppress(OSError), open(self._launch.outside(path), "rb") as file:
                if os.fstat(file.fileno()).st_size <= limit:
                    text = file.read(limit)
                    if self._launch.is_command and b"\0" not in text:
                        # a line that only prints affects no answer
                        text = re.sub(_PRINTED, b"", text)
                    if b"\0" not in text or (is_program and with_programs):
                        yield path, text


def _identifies_replica(name: str) -> bool:
    if exemptions.reason_for("scanned variable", name) == exemptions.JOB:
        return True
    reason = exemptions.reason_for("variable", name)
    return reason == exemptions.REPLICA and name not in _READ_BY_LIBRARIES

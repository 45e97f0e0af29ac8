"""Estimates what the engine's programs other than Python may have used without being recorded."""

import os
import re
from contextlib import suppress

from ray_ckpt.inputs import events, exemptions, modules, places
from ray_ckpt.inputs.events import Log, Run
from ray_ckpt.inputs.exclusions import Exclusions
from ray_ckpt.inputs.own_code import is_own_code
from ray_ckpt.node import elf
from ray_ckpt.snapshot.launch import Launch

_SHELLS = ("sh", "ash", "dash", "bash", "ksh", "zsh")
_TESTERS = ("ls", "find", "test", "[", "stat")
# These do not read the environment. They only pass it to the program that they execute.
_WRAPPERS = ("env", "nice", "nohup", "setsid", "stdbuf", "taskset", "numactl")
# Ways for a shell's command to reach a variable without spelling its name after a "$".
_INDIRECT = r"\$\{!|\$\(\(|(^|[\s;&|(`])(eval|compgen|declare|typeset|export -p|set\s*($|[|;>)`]))"
_GO_DIALER = b"net.(*Dialer)."
# A library with one of these symbols can read variables without getenv. Go's libraries have the
# second, and copy the whole environment as they are loaded.
_SYMBOLS_OF_SCANS = (b"environ\0", b"_cgo_topofstack\0")
_QUOTED_NAME = rb"""["']([A-Z][A-Z0-9_]{2,})["']"""


class Programs:
    def __init__(self, log: Log, launch: Launch, exclusions: Exclusions) -> None:
        self._log = log
        self._launch = launch
        self._exclusions = exclusions
        hooked = {run.path for run in log.runs}
        on_path = modules.locate_programs(log.names[events.PROGRAM], launch).values()
        ran = {*map(os.fsdecode, filter(None, on_path))}
        ran |= {path for path, history in log.paths.items() if history.of(events.RAN)}
        unknown = (it for it in sorted(ran) if not places.is_library(it) and not self._is_tool(it))
        # Static and Go programs make system calls directly, so the preloaded library misses them.
        self.opaque = [
            path
            for path in unknown
            if (path not in hooked and elf.is_static(launch.outside(path)))
            or elf.is_go(launch.outside(path))
        ]

    def scanners(self, loaded: set[str]) -> set[str]:
        """The programs and libraries that may have gone through the whole environment.

        `loaded` has the libraries of the running processes, which log theirs only as they exit.
        """
        paths = {*self.opaque, *(run.path for run in self._log.runs if self._may_scan(run))}
        logged = {path for path, history in self._log.paths.items() if history.of(events.LOADED)}
        paths.update(filter(self._library_scans, filter(places.is_library, logged | loaded)))
        readers = self._log.names[events.SCANNED_BY]
        paths.update(it for it in readers if not (self._is_tool(it) or self._is_known_library(it)))
        return {f"the program {path}" for path in paths}

    def variables_of_python_startup(self) -> set[str]:
        """The variables that Python code may have read before the recorder began in its process.

        That code is the module `site`, the .pth files of installed packages, and what they import.
        """
        runs = (run for run in self._log.runs if run.is_recorded_python)
        # It says where `pip install --user` puts packages. For a class, the check uses sys.path.
        found = {"PYTHONUSERBASE"} if self._launch.is_command else set()
        for path in {path for run in runs for path in run.read | run.looked_at}:
            if "-packages/" in path and path.endswith((".pth", ".py")) and not is_own_code(path):
                with suppress(OSError), open(self._launch.outside(path), "rb") as file:
                    found.update(map(os.fsdecode, re.findall(_QUOTED_NAME, file.read())))
        return found

    def began_as_python(self) -> bool:
        """Whether the command is Python, with no wrapper that could have changed its variables."""
        with open(self._launch.argv[0], "rb") as program:
            is_env_script = re.match(rb"#! ?/usr/bin/env +python[\d.]*\s*\n", program.read(64))
        first_runs = self._log.runs[: 2 if is_env_script else 1]
        return any(run.is_recorded_python for run in first_runs)

    def dialers(self) -> list[str]:
        """The static and Go programs that contain Go's code for connecting to a server."""
        return [path for path in self.opaque if self._contains(path, _GO_DIALER)]

    def checked_by_shells(self) -> set[str]:
        """The paths that a script has tested or listed, as with `[ -d lora ]`."""
        runs = self._log.runs
        return {path for run in runs if self._is_part_of_script(run) for path in run.looked_at}

    def _library_scans(self, path: str) -> bool:
        if self._is_known_library(path) or not self._may_be_the_application(path):
            return False
        names = elf.symbol_names(self._launch.outside(path))
        return any(symbol in names for symbol in _SYMBOLS_OF_SCANS)

    def _embeds_python(self, path: str) -> bool:
        """Whether a program in which Python ran is another compiled program, such as uWSGI."""
        target = os.path.realpath(self._launch.outside(path))
        return "python" not in os.path.basename(target) and bool(elf.symbol_names(target))

    def _may_scan(self, run: Run) -> bool:
        if not run.path or self._is_tool(run.path):
            return False
        if run.is_recorded_python:
            return self._launch.is_command and self._embeds_python(run.path)
        if os.path.basename(run.path) in _SHELLS:
            # A script that the engine has just written is in the engine's private temporary folder.
            is_temporary = any(re.match(r"/dev/shm/\.?tmp/", path) for path in run.read)
            ran_a_script = is_temporary or any(map(self._may_be_the_application, run.read))
            return ran_a_script or any(re.search(_INDIRECT, it) for _, it in self._log.arguments)
        return not (run.was_replaced and os.path.basename(run.path) in _WRAPPERS)

    def _is_part_of_script(self, run: Run) -> bool:
        is_script = not run.is_recorded_python and run.path in run.read
        return is_script or os.path.basename(run.path) in (*_SHELLS, *_TESTERS)

    def _is_tool(self, path: str) -> bool:
        is_listed = exemptions.reason_for("program", os.path.basename(path)) is not None
        return is_listed and not self._belongs_to_user(os.path.normpath(path))

    def _is_known_library(self, path: str) -> bool:
        is_listed = exemptions.reason_for("library", os.path.basename(path)) is not None
        return is_listed and not self._belongs_to_user(path)

    def _may_be_the_application(self, path: str) -> bool:
        """All of a launched command may be installed, so its installed files count too."""
        if self._launch.is_command:
            return not (is_own_code(path) or self._exclusions.is_exempt_location(path))
        return self._belongs_to_user(path)

    def _belongs_to_user(self, path: str) -> bool:
        if path.startswith(("/etc/", "/usr/share/")) or is_own_code(path):
            return False
        return not (
            self._exclusions.is_exempt_location(path) or places.is_software(path, self._launch)
        )

    def _contains(self, path: str, text: bytes) -> bool:
        return elf.contains(self._launch.outside(path), text)

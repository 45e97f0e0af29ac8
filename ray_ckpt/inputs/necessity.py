"""Decides which data files are "needed": a cold start could not do without them.

Only a needed file may be absent from a node that restores; see absence.py.
"""

import os

from ray_ckpt.inputs import credentials, events, places
from ray_ckpt.inputs.digests import REGULAR
from ray_ckpt.inputs.events import History, Log
from ray_ckpt.inputs.homes import homes
from ray_ckpt.inputs.inside import log as python_log
from ray_ckpt.inputs.programs import Programs
from ray_ckpt.snapshot.launch import Launch


class Necessity:
    """Combines the verdicts that inside/necessity.py logged for each use of a file."""

    def __init__(self, log: Log, launch: Launch, programs: Programs) -> None:
        self._log = log
        self._launch = launch
        self._checked_by_shells = programs.checked_by_shells()
        # The folders with a file that the user's code always opens, by its literal name.
        self._certain_folders = {
            os.path.dirname(path)
            for path, history in log.paths.items()
            if log.names[python_log.CERTAIN] and self._was_judged(history, python_log.CERTAIN)
        }
        known = homes(launch)
        self._caches = tuple(f"{known[name]}/" for name in ("cache", "hugging face", "torch"))
        self._general = places.with_ancestors(known.values())  # these contain unrelated files
        self._first_checks: dict[str, int] = {}  # by folder, when the code first checked for a file
        for path, history in log.paths.items():
            folder = os.path.dirname(path)
            found = [event for event in history.events if event.type == REGULAR]
            if found and folder not in self._general and self.was_checked(path):
                earliest = self._first_checks.get(folder, found[0].time)
                self._first_checks[folder] = min(earliest, found[0].time)
        given = [*launch.argv[1:], *launch.env.values()] if launch.is_command else []
        self._given = "\n".join(given)

    def is_needed(self, path: str, size: int) -> bool:
        """Whether a cold start without this file would fail, or would fetch or make it again."""
        history = self._log.paths[path]
        if places.in_hub(path) and self._log.names[python_log.REVISION]:
            return True
        if self.was_checked(path):
            return False
        if places.in_hub(path):
            return True
        if credentials.is_file(path) or self._follows_a_check(path):
            return False
        if path.startswith(self._caches) or self._was_judged(history, python_log.NEEDED):
            return True
        # A library may do without its settings, but not without the weights that it was given.
        is_given = self._was_judged(history, python_log.USED_BY_LIBRARY) or self._is_given(path)
        return is_given and places.is_weights(path, size)

    def was_checked(self, path: str) -> bool:
        """Whether the user's code is prepared for this file or folder to be absent."""
        history = self._log.paths[path]
        if self._was_judged(history, python_log.OPTIONAL) or path in self._checked_by_shells:
            return True
        # An empty listing raises no error, so a listed folder is optional, unless the code also
        # opens one of its files by name.
        is_listed = self._was_judged(history, python_log.LISTED_BY_USER)
        return is_listed and path not in self._certain_folders

    def _follows_a_check(self, path: str) -> bool:
        """Whether the user's code first checked for a file, such as a marker, in a folder above."""
        used = min((event.time for event in self._log.paths[path].of(*events.READS)), default=0)
        return any(self._first_checks.get(it, used) < used for it in places.ancestors(path))

    def _was_judged(self, history: History, verdict: bytes) -> bool:
        files = {f"{event.device}:{event.inode}" for event in history.events if event.type}
        return not files.isdisjoint(self._log.names[verdict])

    def _is_given(self, path: str) -> bool:
        """Whether the arguments or variables of a command name the file or its folder."""
        folder = os.path.dirname(path)
        names = [path] if folder in self._general else [path, folder]
        return any(os.path.basename(name) in self._given for name in names)

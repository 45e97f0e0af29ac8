"""Keeps what the replica's imports do to its environment away from the server.

`ray.serve.llm` imports vLLM or SGLang, which set variables and add to sys.path. A launcher imports
neither, so its server would start in another environment, and could not share a snapshot.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ray_ckpt.node.process_settings import set_variables
from ray_ckpt.serve.llm import PATH_AT_FIRST, VARIABLES_AT_FIRST


class ImportEffects:
    """Create this right after the imports, before Ray sets the variables of an actor."""

    def __init__(self) -> None:
        self._variables = {
            name: VARIABLES_AT_FIRST.get(name)
            for name in {*os.environ, *VARIABLES_AT_FIRST}
            if os.environ.get(name) != VARIABLES_AT_FIRST.get(name)
        }
        self._imported = {name: os.environ.get(name) for name in self._variables}
        self._folders = set(sys.path) - set(PATH_AT_FIRST)

    @contextmanager
    def undone(self) -> Iterator[None]:
        path = list(sys.path)
        names = [name for name, value in self._imported.items() if os.environ.get(name) == value]
        set_variables({name: self._variables[name] for name in names})
        sys.path[:] = [folder for folder in path if folder not in self._folders]
        try:
            yield
        finally:
            sys.path[:] = path
            set_variables({name: self._imported[name] for name in names})

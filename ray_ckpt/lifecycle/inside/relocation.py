"""Updates a copy's modules if the project has moved, so that later imports use the new place."""

import os
import sys
from types import ModuleType


def relocate(moves: dict[bytes, bytes]) -> None:
    """`moves` maps the old file or folder of a top-level module to the new one."""
    pairs = [(os.fsdecode(old), os.fsdecode(new)) for old, new in moves.items()]

    def moved(path: str) -> str:
        for old, new in pairs:
            if f"{path}/".startswith(f"{old}/"):
                return new + path.removeprefix(old)
        return path

    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Unlike `vars`, this does not make a lazily imported module load itself.
            members = object.__getattribute__(module, "__dict__")
            if isinstance(members.get("__path__"), list):
                members["__path__"][:] = [moved(str(path)) for path in members["__path__"]]
            if isinstance(old := members.get("__file__"), str) and moved(old) != old:
                members["__file__"] = moved(old)
                if spec := members.get("__spec__"):
                    spec.origin = moved(old)
                    if getattr(spec.loader, "path", None) == old:
                        spec.loader.path = moved(old)
    sys.path_importer_cache.clear()

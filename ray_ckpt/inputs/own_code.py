"""Says which of ray-ckpt's own files the lookup key covers, and computes their digest.

The key covers the code that makes or reads a snapshot, and the code that runs inside the engine.
It leaves out the code that only calls those, such as the command line and the gateway, so an edit
there retires no snapshot. If the engine does import a file that is left out, that file is recorded
as an input like any other. tests/test_imports.py checks that covered code imports no other code.
"""

import functools
import os

import xxhash

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

_CODE_SUFFIXES = (".py", ".so", ".ptx", ".cjs")
_LEFT_OUT = {"bench", "cli", "gateway", "pool", "serve"}
# The exceptions in serve/: the workload of a deployment, what its engine runs, and the decorator.
# The decorator decides how the user's class is pickled and described, even for an engine that never
# imports it.
_COVERED_IN_SERVE = {
    *("__init__", "inside", "internals", "workload", "decorator"),
    *("asgi", "blueprint", "grpc_calls", "services", "surface"),
    *("actors", "class_workload", "undecorated"),
}


def is_own_code(path: str) -> bool:
    return f"{path}/".startswith(f"{PACKAGE}/")


def is_covered_by_key(path: str, package: str = PACKAGE) -> bool:
    """Whether the package's digest covers this file or folder, which is then no input."""
    if not f"{path}/".startswith(f"{package}/"):
        return False
    top, _, rest = path.removeprefix(f"{package}/").removesuffix(".py").partition("/")
    return top not in _LEFT_OUT or (top == "serve" and rest.partition("/")[0] in _COVERED_IN_SERVE)


@functools.cache
def code_digest(package: str) -> str:
    """Return a digest of the covered modules, libraries and kernels in one of our packages."""
    digest = xxhash.xxh3_128()
    folders = [package]
    for folder in folders:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
            elif entry.name.endswith(_CODE_SUFFIXES) and is_covered_by_key(entry.path, package):
                with open(entry.path, "rb", buffering=0) as file:
                    content = xxhash.xxh3_128_digest(file.readall())
                digest.update(os.fsencode(entry.path.removeprefix(package)) + content)
    return digest.hexdigest()

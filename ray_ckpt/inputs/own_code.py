"""The files of ray-ckpt itself. A snapshot holds that code, so all of it is part of the key."""

import functools
import os

import xxhash

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def is_own_code(path: str) -> bool:
    """Such a file need not be recorded as an input."""
    return f"{path}/".startswith(f"{PACKAGE}/")


@functools.cache
def code_digest(package: str) -> str:
    """A digest of every module, library and kernel under one of our package folders."""
    digest, folders = xxhash.xxh3_128(), [package]
    for folder in folders:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.endswith((".py", ".so", ".ptx")):
                with open(entry.path, "rb", buffering=0) as file:
                    content = xxhash.xxh3_128_digest(file.readall())
                digest.update(os.fsencode(entry.path.removeprefix(package)) + content)
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
    return digest.hexdigest()

"""Runs one of our modules in a bare interpreter, which starts in milliseconds."""

import os
import sys


def command(module: str) -> list[str]:
    """Return a command that calls `module.main()`, with only the standard library and ray_ckpt."""
    return [sys.executable, "-I", "-S", "-B", os.path.abspath(__file__), module]


if __name__ == "__main__":
    sys.path.append(os.path.abspath(f"{__file__}/../../.."))
    __import__(sys.argv.pop(1), fromlist=["main"]).main()

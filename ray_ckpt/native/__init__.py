"""Finds the C libraries that setup.py builds, one from each folder of the top-level native/.

They are plain shared libraries, which are loaded with ctypes or LD_PRELOAD. bulk.py wraps
native/bulk. Each of the others is loaded by the module that uses it, through `library_path`.
"""

import os

from ray_ckpt.errors import Unsupported

FOLDER = os.path.dirname(os.path.abspath(__file__))


def library_path(name: str) -> str:
    path = os.path.join(FOLDER, f"libray_ckpt_{name}.so")
    if not os.path.exists(path):
        raise Unsupported(
            f"{path} is missing.", fix="Install ray-ckpt with pip, which compiles it."
        )
    return path

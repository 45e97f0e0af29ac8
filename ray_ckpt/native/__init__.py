"""The C libraries that setup.py builds from native/."""

import os

from ray_ckpt.errors import Unsupported


def library_path(name: str) -> str:
    path = os.path.join(os.path.dirname(os.path.abspath(__file__)), f"libray_ckpt_{name}.so")
    if not os.path.exists(path):
        raise Unsupported(f"{path} is missing. Install ray-ckpt with pip, which compiles it.")
    return path

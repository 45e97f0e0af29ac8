"""A launch's "homes": the folders from which programs build paths, such as HOME and its caches.

Another launch may have them elsewhere.
"""

import os

from ray_ckpt.inputs.kubelet import stable
from ray_ckpt.snapshot.launch import Launch

CACHES = ("cache", "hugging face", "hub", "torch")  # the names of the folders that are caches


def homes(launch: Launch) -> dict[str, str]:
    """Each folder by its name, as the sandbox sees it."""
    env = launch.env
    home = env.get("HOME") or os.path.expanduser("~")
    cache = env.get("XDG_CACHE_HOME") or f"{home}/.cache"
    hugging_face = env.get("HF_HOME") or f"{cache}/huggingface"
    hub = env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or f"{hugging_face}/hub"
    in_root = launch.inside(launch.cwd) != launch.cwd
    found = {
        "cwd": launch.cwd if in_root else stable(os.path.realpath(launch.cwd)),
        "home": home,
        "cache": cache,
        "config": env.get("XDG_CONFIG_HOME") or f"{home}/.config",
        "data": env.get("XDG_DATA_HOME") or f"{home}/.local/share",
        "hugging face": hugging_face,
        "hub": hub,
        "temporary": launch.temporary,
        "torch": env.get("TORCH_HOME") or f"{cache}/torch",
    }
    for name, folder in found.items():
        folder = home + folder[1:] if folder.startswith("~/") else folder
        found[name] = launch.inside(os.path.normpath(os.path.join(launch.cwd, folder)))
    return found


def cache_prefixes(launch: Launch) -> tuple[str, ...]:
    """The homes that are caches, each with a final "/"."""
    known = homes(launch)
    return tuple(f"{known[name]}/" for name in CACHES)

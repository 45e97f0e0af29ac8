"""Models from the Hugging Face hub: resolved and downloaded by the owner, which has the token."""

import os
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from ray_ckpt.inputs.revisions import commit_in_cache, commit_on_hub, offline
from ray_ckpt.workloads.server.errors import Declined

# The first of these that a repository has is what a server loads; the others can be as large.
WEIGHTS = ("*.safetensors", "*.bin", "*.pt")
_NEVER: tuple[str, ...] = ("original/*", "metal/*", "onnx/*", "openvino/*", "coreml/*", "runs/*")
_NEVER += ("*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.ot", "*.pth", "*.tflite")

# A folder or a repository, its revision, and the weights that are needed from it.
Named = tuple[str, str, tuple[str, ...]]


class Repo(msgspec.Struct, frozen=True):
    name: str
    revision: str
    commit: str
    reachable: bool  # or else the hub's cache on this node has to do
    weights: tuple[str, ...]  # patterns, in order of preference


def resolve(named: Iterable[Named], env: dict[str, str]) -> list[Repo]:
    """The hub repositories that the flags name, each at the commit that the server would load."""
    repos: dict[tuple[str, str], Repo] = {}
    for name, revision, weights in named:
        if "://" in name:
            raise Declined(f"{name.partition('://')[0]}:// models have no revision to go by.")
        if _is_repo(name) and (name, revision) not in repos:
            repos[name, revision] = Repo(name, revision, *_commit(name, revision, env), weights)
    return list(repos.values())


def download(repo: Repo, weights_dir: str | None, token: str | None, show_progress: bool) -> None:
    import fnmatch

    from huggingface_hub import snapshot_download, utils

    if not show_progress:
        utils.disable_progress_bars()

    def fetch(**which: Any) -> str:
        return str(snapshot_download(repo.name, revision=repo.revision, token=token, **which))

    try:
        folder = fetch(ignore_patterns=[*_NEVER, *WEIGHTS])
        for pattern in repo.weights:
            held = fetch(allow_patterns=[pattern], ignore_patterns=_NEVER, cache_dir=weights_dir)
            if os.path.isdir(held) and fnmatch.filter(os.listdir(held), pattern):
                break
    except Exception as error:
        raise Declined(f"Cannot download {repo.name}: {type(error).__name__}.") from error
    if os.path.basename(folder) != repo.commit:
        raise Declined(f"{repo.name} changed on the hub during this launch.")


def weights_for(load_format: str | None) -> tuple[str, ...]:
    return {"dummy": (), "pt": ("*.pt",), "npcache": ("*.bin",)}.get(load_format or "", WEIGHTS)


def adapter_path(adapter: str, json_key: str) -> str:
    """Of a LoRA adapter that is given as PATH, as NAME=PATH or as JSON."""
    if not adapter.lstrip().startswith("{"):
        return adapter.split("=", 1)[-1]
    path = re.search(rf'"{json_key}"\s*:\s*"([^"]*)"', adapter)
    return path[1] if path else ""


def _is_repo(name: str) -> bool:
    if name.startswith(("/", ".")) or os.path.exists(name):
        return False
    return re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name) is not None


def _commit(name: str, revision: str, env: dict[str, str]) -> tuple[str, bool]:
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision, not offline(env)
    if not offline(env) and (commit := commit_on_hub(name, revision, env)):
        return commit, True
    commit = commit_in_cache(name, revision, env)
    if not commit:
        raise Declined(
            f"{name} is not a folder here, and neither the hub nor its cache says which commit "
            f"{revision!r} is. Check the name and HF_TOKEN, or pass the commit as --revision."
        )
    return commit, False

"""Finds the commit of each Hugging Face repository that a server's flags name."""

import os
import re
from collections.abc import Iterable

import msgspec

from ray_ckpt.inputs.errors import InputsChanged
from ray_ckpt.inputs.revisions import commit_in_cache, commit_on_hub, offline
from ray_ckpt.workloads.server.errors import Declined

# A folder or a repository that a flag names, and the revision that is asked for.
Named = tuple[str, str]


class Repo(msgspec.Struct, frozen=True):
    name: str
    revision: str
    commit: str
    reachable: bool  # if False, the commit comes from the hub's cache on this node


def resolve(named: Iterable[Named], env: dict[str, str]) -> list[Repo]:
    """The hub repositories that the flags name, each at the commit that the server would load."""
    repos: dict[Named, Repo] = {}
    for name, revision in named:
        if "://" in name:
            raise Declined(f"{name.partition('://')[0]}:// models have no revision to go by.")
        if _is_repo(name) and (name, revision) not in repos:
            repos[name, revision] = Repo(name, revision, *_commit(name, revision, env))
    return list(repos.values())


def check_loaded(repos: Iterable[Repo], env: dict[str, str], download_dir: str | None) -> None:
    """Raises InputsChanged if the server may have loaded another commit than the resolved one.

    A server finds a revision's files through the `refs` folder of the cache that it loads from.
    """
    for repo in repos:
        cached = commit_in_cache(repo.name, repo.revision, env)
        if cached not in (None, repo.commit):
            raise InputsChanged(
                f"{repo.name} was at commit {repo.commit} when this launch began, and the hub's "
                f"cache now has {cached}. A later start captures again."
            )
        if download_dir:
            cached = commit_in_cache(repo.name, repo.revision, {"HF_HUB_CACHE": download_dir})
            if cached not in (None, repo.commit):
                raise InputsChanged(
                    f"{repo.name} is at commit {repo.commit}, but --download-dir has {cached}.",
                    fix=f"Remove the model from {download_dir}, or pass a commit as --revision.",
                )


def adapter_path(adapter: str, json_key: str) -> str:
    """The path or repository of a LoRA adapter that is given as PATH, NAME=PATH or JSON."""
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
            f"{revision!r} is.",
            fix="Check the name and HF_TOKEN, or pass the commit as --revision.",
        )
    return commit, False

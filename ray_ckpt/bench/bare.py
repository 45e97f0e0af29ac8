"""Runs a model in a plain child process, to measure GPU transfers without CRIU or a store."""

import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_ckpt.lifecycle.tree import Tree

_models: list[Any] = []  # in the child process, this contains its one model


@contextmanager
def started(
    model: str, size: int, libraries: Sequence[str], env: Mapping[str, str] = {}
) -> Iterator["Tree"]:
    from ray_ckpt.lifecycle.tree import Tree
    from ray_ckpt.snapshot.launch import Launch

    argv = [sys.executable, "-P", "-c", "import signal; signal.pause()"]
    launch = Launch(argv=argv, env={**os.environ, **env}, cwd=os.getcwd(), sys_path=sys.path)
    with closing(Tree(launch, isolated=False, private_network=False, listener=None)) as tree:
        tree.spawn(libraries, {})
        tree.main.call(_make, model, size, timeout=600)
        yield tree


def call(tree: "Tree", method: str) -> Any:
    return tree.main.call(_call, method)


def _make(model: str, size: int) -> None:
    sys.path.insert(0, os.getcwd())  # this call may arrive before Python has added that folder
    _models.append(pkgutil.resolve_name(model)(size))


def _call(method: str) -> Any:
    return getattr(_models[0], method)()

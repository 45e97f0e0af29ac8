"""build, explain and prefetch for a gateway's models file. They need no Ray."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway import config
from ray_ckpt.gateway.launcher_client import Launcher, Owner, ServerRecipe
from ray_ckpt.pool.meter import Meter
from ray_ckpt.store.prefetch import Request
from ray_ckpt.workloads.server.spec import ServerSpec

T = TypeVar("T")


class ModelsFile:
    def __init__(self, path: str, changes: dict[str, Any]) -> None:
        """`changes` are the options from the command line, which override those in the file."""
        self._name = os.path.basename(path)
        self._meter = Meter()
        self._specs = [
            msgspec.structs.replace(spec, options=spec.options.updated(changes))
            for spec in config.read(path).servers.values()
        ]

    def build(self) -> list[tuple[str, str, dict[str, Any] | str]]:
        """Capture the models one after the other, so that each has the GPU to itself."""
        return [(self._name, it.name, self._try(it, Owner.build, str)) for it in self._specs]

    def explain(self) -> list[tuple[str, str, tuple[bool, str]]]:
        return [
            (self._name, it.name, self._try(it, Owner.explain, lambda why: (False, why)))
            for it in self._specs
        ]

    def requests(self) -> list[Request]:
        """Find the snapshot that each model would restore, in order to prefetch it."""
        found = []
        for spec in self._specs:
            try:
                place: dict[str, Any] = self._call(spec, Owner.locate)
            except CheckpointError as error:
                raise error.restated(f"{spec.name}: {error.problem}") from None
            found.append(Request(storage_options=spec.options.storage_options, **place))
        return found

    def _try(
        self, spec: ServerSpec, method: Callable[[Owner], T], failed: Callable[[str], Any]
    ) -> Any:
        """Like `_call`, but after an error return what `failed` makes of its message."""
        try:
            return self._call(spec, method)
        except CheckpointError as error:
            return failed(str(error))

    def _call(self, spec: ServerSpec, method: Callable[[Owner], T]) -> T:
        """Start a launcher for this model, as the gateway would, and call one method in it."""
        launcher = Launcher(ServerRecipe(spec))
        try:
            launcher.open(self._meter.environment(self._meter.gpus[: spec.gpus]))
            return launcher.call(method)
        except KeyboardInterrupt:
            launcher.interrupt()
            raise
        finally:
            launcher.stop()

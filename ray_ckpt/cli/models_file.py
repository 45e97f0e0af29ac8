"""build, explain and prefetch for a gateway's file of models. They need no Ray."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from ray_ckpt.errors import CheckpointError
from ray_ckpt.gateway import config
from ray_ckpt.gateway.launcher_client import Launcher, Owner, ServerRecipe
from ray_ckpt.gateway.spec import ServerSpec
from ray_ckpt.pool.meter import Meter
from ray_ckpt.store.prefetch import Request

T = TypeVar("T")


class ModelsFile:
    def __init__(self, path: str, store_changes: dict[str, Any]) -> None:
        self._name, self._meter = os.path.basename(path), Meter()
        self._specs = [
            msgspec.structs.replace(
                spec, options=msgspec.structs.replace(spec.options, **store_changes)
            )
            for spec in config.read(path).servers.values()
        ]

    def build(self) -> list[tuple[str, str, dict[str, Any] | str]]:
        """One model after the other, each alone on the GPU."""
        return [(self._name, it.name, self._try(it, Owner.build, str)) for it in self._specs]

    def explain(self) -> list[tuple[str, str, tuple[bool, str]]]:
        return [
            (self._name, it.name, self._try(it, Owner.explain, lambda why: (False, why)))
            for it in self._specs
        ]

    def requests(self) -> list[Request]:
        found = []
        for spec in self._specs:
            try:
                place: dict[str, Any] = self._call(spec, Owner.locate)
            except CheckpointError as error:
                raise type(error)(f"{spec.name}: {error}") from None
            found.append(Request(storage_options=spec.options.storage_options, **place))
        return found

    def _try(
        self, spec: ServerSpec, method: Callable[[Owner], T], failed: Callable[[str], Any]
    ) -> Any:
        try:
            return self._call(spec, method)
        except CheckpointError as error:
            return failed(str(error))

    def _call(self, spec: ServerSpec, method: Callable[[Owner], T]) -> T:
        launcher = Launcher(ServerRecipe(spec))
        try:
            launcher.open(self._meter.environment(self._meter.gpus[: spec.gpus]))
            return launcher.call(method)
        except KeyboardInterrupt:
            launcher.interrupt()
            raise
        finally:
            launcher.stop()

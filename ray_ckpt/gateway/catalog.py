"""The names that clients can ask for: models, their aliases, and their LoRA adapters.

It also remembers the adapters that were loaded at run time. Every request carries that record, so
a server that was restored, or that runs in another Serve replica, is given them before it answers.
"""

import time
from collections import Counter
from collections.abc import Awaitable, Callable

import msgspec

from ray_ckpt.gateway.config import Config
from ray_ckpt.gateway.request import AdapterCall, LoadedAdapters, Target
from ray_ckpt.gateway.responses import ApiError
from ray_ckpt.workloads.server.spec import ServerSpec

AdaptersByModel = dict[str, list[str]]


class _Record(msgspec.Struct):
    """One model's adapters that the models file does not list. A changed `spec` drops them."""

    spec: ServerSpec
    loaded: LoadedAdapters
    discovered: list[str] = []


class Catalog:
    def __init__(
        self, config: Callable[[], Config], discover: Callable[[], Awaitable[AdaptersByModel]]
    ) -> None:
        """`discover` gives the adapters that the servers have listed, and wakes none of them."""
        self._config = config
        self._discover = discover
        self._records: dict[str, _Record] = {}

    async def names(self) -> dict[str, str | None]:
        """The names for /v1/models. An adapter's name maps to its model, and any other to None."""
        await self.refresh()
        names: dict[str, str | None] = dict.fromkeys(self._config().names)
        pairs = [(model, it) for model in self._config().servers for it in self._adapters_of(model)]
        owners = Counter(adapter for _, adapter in pairs)
        for model, adapter in pairs:
            is_unique = owners[adapter] == 1 and self._config().names.get(adapter, model) == model
            names[adapter if is_unique else f"{model}:{adapter}"] = model
        return names

    async def find(self, name: str) -> Target:
        if target := self.find_known(name):
            return target
        await self.refresh()
        if target := self.find_known(name):
            return target
        raise unknown_model(name)

    def find_server(self, name: str) -> Target:
        """Finds the NAME of /models/NAME. An adapter is refused, or its base model would answer."""
        if model := self._config().names.get(name):
            return self._target(name, model)
        if target := self.find_known(name):
            raise adapter_in_path(target)
        raise unknown_model(name)

    def knows_adapter(self, target: Target) -> bool:
        """Whether the target's adapter exists. MODEL:ADAPTER gives a target for any ADAPTER."""
        return target.adapter is not None and target.adapter in self._adapters_of(target.model)

    def check_name_is_free(self, adapter: str) -> None:
        """Refuse a model's name, which would reach the base model once the adapter is unloaded."""
        if model := self._config().names.get(adapter):
            message = (
                f"{adapter!r} is a name of the model {model}, so an adapter cannot have it. Choose "
                "another name, or move it from `aliases` to `adapters` in the models file."
            )
            raise ApiError(409, "name_in_use", message)

    def record(self, model: str, call: AdapterCall, status: int) -> None:
        """Takes note of a load or an unload that the server has answered with `status`."""
        if model in self._config().servers and call.has_taken_effect(status):
            record = self._record_of(model)
            version = max(time.time_ns(), record.loaded.version + 1)
            record.loaded = record.loaded.after(call, version)

    def find_known(self, name: str) -> Target | None:
        config = self._config()
        if model := config.names.get(name):
            return self._target(name, model)
        owners = [model for model in config.servers if name in self._adapters_of(model)]
        if len(owners) > 1:
            choices = " or ".join(f"{model}:{name}" for model in owners)
            message = f"Several models have an adapter of that name. Ask for {choices}."
            raise ApiError(400, "model_ambiguous", message)
        if owners:
            return self._target(name, owners[0], adapter=name)
        # MODEL:ADAPTER also reaches an adapter that only the server knows so far.
        for known in sorted(config.names, key=len, reverse=True):
            if name.startswith(f"{known}:") and (adapter := name[len(known) + 1 :]):
                return self._target(name, config.names[known], adapter)
        return None

    def _target(self, asked: str, model: str, adapter: str | None = None) -> Target:
        routing = self._config().routing[model]
        return Target(asked, model, adapter, routing, self._record_of(model).loaded)

    def _adapters_of(self, model: str) -> list[str]:
        record = self._record_of(model)
        declared = self._config().routing[model].adapters
        return list(dict.fromkeys([*declared, *record.discovered, *record.loaded.calls]))

    def _record_of(self, model: str) -> _Record:
        spec = self._config().servers[model]
        record = self._records.get(model)
        if record is None or record.spec != spec:  # an adapter may not fit the new weights
            record = self._records[model] = _Record(spec, LoadedAdapters(time.time_ns(), {}))
        return record

    async def refresh(self) -> None:
        found = await self._discover()
        for model in self._config().servers:
            if model in found:
                self._record_of(model).discovered = found[model]


def unknown_model(name: str) -> ApiError:
    message = f"There is no model {name[:200]!r}. /v1/models lists them."
    return ApiError(404, "model_not_found", message)


def adapter_in_path(target: Target) -> ApiError:
    message = (
        f"{target.asked[:200]!r} is an adapter, and /models/NAME would reach its base model. "
        "Give it as `model` in a request to /v1/... instead."
    )
    return ApiError(400, "model_is_adapter", message)

"""A server's own list of models, and the name under which it serves what a client asked for."""

import logging
from collections.abc import Iterable
from typing import Any

import msgspec

from ray_ckpt.gateway.request import Target
from ray_ckpt.gateway.responses import ApiError

log = logging.getLogger("ray_ckpt")

# On its other routes, such as /v1/responses and /v1/rerank, SGLang accepts the name of an adapter
# and answers from the base model.
_SGLANG_ADAPTER_ROUTES = {
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/messages"),
    *("/v1/messages/count_tokens", "/v1/tokenize", "/v1/detokenize", "/tokenize", "/detokenize"),
}
# The gateway gives these fields of a model's card itself, since they have the server's names.
_NAMING_FIELDS = {"id", "object", "created", "owned_by", "parent", "root", "aliases"}

# For each name that clients can ask for, the other fields of its card, such as max_model_len.
Cards = dict[str, dict[str, Any]]


class _Card(msgspec.Struct):
    id: str
    parent: Any = None  # an adapter's base model
    root: Any = None  # in vLLM, all the names of one model have the same root
    owned_by: Any = None


class _Answer(msgspec.Struct):
    data: list[_Card]


class Listing:
    def __init__(self, answer: bytes, kind: str) -> None:
        """`answer` is the body of /v1/models. Not every command has such a list."""
        try:
            decoded = msgspec.json.decode(answer)
            cards = msgspec.convert(decoded, _Answer).data
        except ValueError:
            cards = []
        self._fields = {card["id"]: card for card in decoded["data"]} if cards else {}
        self._bases = [card for card in cards if not card.parent]
        self._names = {card.id for card in cards}
        self.adapters = [card.id for card in cards if card.parent]
        self._is_sglang = kind == "sglang" or any(card.owned_by == "sglang" for card in cards)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @property
    def has_several_models(self) -> bool:
        if any(map(_is_from_ollama, self._bases)):
            return True  # even if Ollama lists one model, that is only the one pulled so far
        return len({str(card.root or card.id) for card in self._bases}) > 1

    def synonyms(self, name: str) -> frozenset[str]:
        """vLLM answers under the first of a model's names, whichever of them it was asked for."""
        bases = {card.id for card in self._bases}
        return frozenset(bases if name in bases and not self.has_several_models else [name])

    def adapter_in(self, target: Target) -> str | None:
        """The adapter in a name of the form BASE:ADAPTER, if the server is SGLang."""
        if not self._is_sglang or target.asked in self._names:
            return None
        for card in self._bases:
            if target.asked.startswith(f"{card.id}:"):
                return target.asked[len(card.id) + 1 :]
        if target.asked == target.model:  # the colon is part of the model's name, as in qwen3:8b
            return None
        return target.asked.removeprefix(target.model).partition(":")[2] or None

    def name_of_adapter(self, adapter: str, target: Target, path: str) -> str:
        if self._is_sglang and self._bases and adapter.strip():
            if path.rstrip("/") not in _SGLANG_ADAPTER_ROUTES:
                message = f"SGLang does not apply adapters on {path}. Use /v1/chat/completions."
                raise ApiError(400, "model_not_supported", message)
            # SGLang would answer a bare adapter name with the base model. The list is not checked:
            # SGLang refuses an unknown adapter itself, and reloads one that it has evicted.
            return f"{self._bases[0].id}:{adapter}"
        if adapter in self.adapters:
            return adapter
        # Not every server marks its adapters with a parent.
        is_known = adapter in target.routing.adapters or adapter in target.loaded.calls
        if is_known and (listed := self._listed(adapter)):
            return listed
        message = f"The server of {target.model} has no adapter {adapter[:200]!r} loaded."
        raise ApiError(404, "model_not_found", message)

    def name_of_model(self, target: Target) -> str:
        """The server's own name for the base model that was asked for.

        vLLM refuses any other name, and starting it with the gateway's would need another snapshot.
        """
        served_name = target.routing.served_name
        if not self._names:
            return served_name or target.asked
        if listed := self._find(target.asked, served_name):
            return listed
        log.warning(
            "The server of %s does not list %s. Set `served_name` to one of its names: %s",
            target.model,
            served_name or target.asked,
            ", ".join(sorted(self._names)),
        )
        message = (
            f"The server of {target.model} does not list the model {target.asked!r}. Name one "
            "that it has in the models file, as an alias or as `served_name`."
        )
        raise ApiError(404, "model_not_found", message)

    def cards(self, names: Iterable[str], served_name: str | None) -> Cards:
        """The server's own fields for the gateway's `names` of its model, and for its adapters."""
        found = {name: self._find(name, served_name) for name in [*names, *self.adapters]}
        return {name: self._own_fields(listed) for name, listed in found.items() if listed}

    def _own_fields(self, listed: str) -> dict[str, Any]:
        card = self._fields[listed]
        # A field that quotes the path of the weights is left out, whatever it is called.
        paths = [path for path in (listed, str(card.get("root"))) if "/" in path]
        return {
            field: value
            for field, value in card.items()
            if field not in _NAMING_FIELDS and not any(path in str(value) for path in paths)
        }

    def _find(self, name: str, served_name: str | None) -> str | None:
        if listed := self._listed(name):
            return listed
        if served_name:
            return self._listed(served_name)
        return self._bases[0].id if self._bases and not self.has_several_models else None

    def _listed(self, name: str) -> str | None:
        """Ollama lists a model that has no tag with the tag `latest`."""
        return next((it for it in (name, f"{name}:latest") if it in self._names), None)


def _is_from_ollama(card: _Card) -> bool:
    """Ollama gives every name a tag, and its namespace as the owner."""
    namespace = card.id.split("/")[-2] if "/" in card.id else "library"
    return ":" in card.id and card.owned_by == namespace

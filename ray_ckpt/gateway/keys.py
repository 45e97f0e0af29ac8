"""The named API keys of a models file. The file has only the SHA-256 hash of each key."""

import hashlib
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta

from ray_ckpt import fields
from ray_ckpt.fields import PositiveCount, Setting, Text

if TYPE_CHECKING:
    from ray_ckpt.gateway.document import Value

CLIENT_VARIABLE = "RAY_CKPT_API_KEY"
ADMIN_VARIABLE = "RAY_CKPT_ADMIN_KEY"
NAME_RULE = "a key's name has up to 64 letters, digits and the signs . _ @ + -"


class ApiKey(msgspec.Struct, frozen=True, kw_only=True):
    sha256: Annotated[
        str,
        Meta(pattern=r"\A[0-9a-fA-F]{64}\Z"),
        Setting("the 64 hexadecimal digits that `ray-ckpt api-key` prints, and not the key itself"),
    ]
    # The models that it may use, with their aliases and adapters. None stands for all of them.
    models: Annotated[tuple[Text, ...] | None, Setting("a model's name, or a list of names")] = None
    max_requests: PositiveCount | None = None  # that wait or run at once
    admin: Annotated[bool, Setting("true or false")] = False


FIELDS = fields.of(ApiKey)


def hash_of(key: bytes) -> str:
    """A generated key is too long to guess, so it needs no salt and no slow hash."""
    return hashlib.sha256(key).hexdigest()


def is_name(text: str) -> bool:
    """The access log shows the keys in the environment under the names of their variables."""
    is_variable = text in (CLIENT_VARIABLE, ADMIN_VARIABLE)
    return bool(re.fullmatch(r"[\w.@+-]{1,64}", text)) and not is_variable


def read(section: "Value", names: Mapping[str, str]) -> dict[str, ApiKey]:
    """Reads `keys`. `names` maps the name and the aliases of each model to its name."""
    keys = {}
    owners: dict[str, str] = {}
    for name, entry in ({} if section.is_blank else section.items()).items():
        if not is_name(name):
            entry.refuse(f"{NAME_RULE}, and is not the name of one of our variables.")
        key = keys[name] = _read_one(entry, names)
        if owners.setdefault(key.sha256, name) != name:
            entry.refuse(f"this has the same hash as the key {owners[key.sha256]}.")
    return keys


def _read_one(entry: "Value", names: Mapping[str, str]) -> ApiKey:
    given = entry.settings(FIELDS)
    if "sha256" not in given:
        entry.refuse("a key needs `sha256`.", fix="`ray-ckpt api-key NAME` prints an entry.")
    settings = {name: value.read(name, FIELDS[name]) for name, value in given.items()}
    settings["sha256"] = settings["sha256"].lower()
    if "models" in entry.items():  # deleting the last line of the list must not allow all models
        settings.setdefault("models", ())
    key = ApiKey(**settings)
    if key.admin and key.models is not None:
        entry.refuse("an administrator may use every model.", fix="Take out `admin` or `models`.")
    models = set(names.values())
    for model in key.models or ():
        if model in names and model not in models:
            given["models"].refuse(f"{model} is an alias.", fix=f"Write {names[model]}.")
        with given["models"].blamed():
            fields.check_name(model, sorted(models), "this names a model that the file lacks.")
    return key

"""Reads the APP argument of a subcommand: an import path, or a Serve config file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import msgspec

from ray_ckpt.errors import ConfigError

_URL = "://"


class Target(msgspec.Struct, frozen=True, kw_only=True):
    """One Serve application, not imported yet."""

    name: str
    import_path: str
    args: dict[str, Any] = {}
    runtime_env: dict[str, Any] = {}
    overrides: dict[str, dict[str, Any]] = {}  # a config file's settings, by deployment


def read(app: str, arguments: Sequence[str] = ()) -> list[Target]:
    """`arguments` are KEY=VALUE words for the function that builds the application."""
    if os.path.isfile(app) or app.endswith((".yaml", ".yml")):
        if arguments:
            raise ConfigError("A config file gives its own arguments, under `args`.")
        return _read_config(app)
    parts = app.replace(":", ".", 1).split(".")
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{app!r} is neither a Serve config file nor a path such as 'main:app'.")
    if bad := [argument for argument in arguments if "=" not in argument.lstrip("=")]:
        raise ConfigError(f"Write the application's argument {bad[0]!r} as KEY=VALUE.")
    args = {key: value for key, _, value in (argument.partition("=") for argument in arguments)}
    return [Target(name="default", import_path=app, args=args)]


def runtime_env(file: str | None, text: str | None, working_dir: str | None) -> dict[str, Any]:
    """Combine --runtime-env, --runtime-env-json and --working-dir, as `serve run` does."""
    if file and text:
        raise ConfigError("Give either --runtime-env or --runtime-env-json.")
    try:
        env = _load_yaml(file) if file else msgspec.json.decode(text or "{}")
    except msgspec.DecodeError as error:
        raise ConfigError(f"--runtime-env-json is not JSON: {error}") from None
    if not isinstance(env, dict):
        raise ConfigError("A runtime environment is a mapping, such as {'pip': ['emoji']}.")
    if working_dir and _URL not in working_dir and not os.path.exists(working_dir):
        raise ConfigError(f"The working directory {working_dir} does not exist.")
    return env | ({"working_dir": working_dir} if working_dir else {})


def _read_config(path: str) -> list[Target]:
    from ray.serve.schema import ServeDeploySchema

    document = _load_yaml(path)
    if not isinstance(document, dict) or not document.get("applications"):
        raise ConfigError(f"{path} has no `applications`.", fix="`serve build` writes such a file.")
    try:
        ServeDeploySchema(**document)
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{path} is not a valid Serve config: {error}") from None
    return [
        Target(
            name=entry.get("name") or "default",
            import_path=entry["import_path"],
            args=entry.get("args") or {},
            runtime_env=entry.get("runtime_env") or {},
            overrides={each["name"]: each for each in entry.get("deployments") or ()},
        )
        for entry in document["applications"]
    ]


def _load_yaml(path: str) -> Any:
    import yaml

    try:
        with open(path, "rb") as file:
            return yaml.safe_load(file)
    except (OSError, yaml.YAMLError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None
    # PyYAML does not wrap these in a YAMLError
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f"Cannot read {path}: {error}.", fix="Quote text that looks like a date or a number."
        ) from None

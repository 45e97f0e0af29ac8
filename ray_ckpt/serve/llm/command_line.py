"""Turns an LLMConfig into the launcher's command line.

Whatever cannot be turned into a flag raises Declined, so that Ray's own class serves the model.
Before a capture, the server's own parser confirms that each flag gives its setting the same value.
No error repeats a value, because any value may be a secret.
"""

import json
import os
from typing import Any

import msgspec

from ray_ckpt.workloads.server.errors import Declined
from ray_ckpt.workloads.server.flags import flag_for

# These configure the server's HTTP side. Ray's classes have none, and accept them to no effect.
_HTTP_SETTINGS = (
    *("host", "port", "uds", "api_key", "admin_api_key", "middleware"),
    *("root_path", "fastapi_root_path", "config"),
)
# vLLM's switches that have no --no- form.
_VLLM_ONLY_ON = ("disable_log_stats", "aggregate_engine_logging")


class CommandLine(msgspec.Struct, frozen=True):
    words: list[str]
    settings: dict[str, Any]  # the keyword arguments that the words stand for, except the model


def for_vllm(llm_config: Any) -> CommandLine:
    loading = llm_config.model_loading_config
    model = loading.model_source or loading.model_id
    if not isinstance(model, str) or "://" in model:
        raise Declined(
            "Ray downloads model_source from a bucket, so a restore could not see a change to it.",
            fix="Name a model on the Hugging Face hub, or a folder that each node has.",
        )
    settings = dict(llm_config.engine_kwargs)
    if names := settings.keys() & {"model", "served_model_name"}:
        raise Declined(f"Ray does not allow {min(names)} in engine_kwargs.")
    # Ray's class chooses the executor itself. The launcher's runs the same workers as processes.
    if settings.get("distributed_executor_backend") in ("ray", "mp"):
        del settings["distributed_executor_backend"]
    if model != loading.model_id:
        settings["served_model_name"] = [loading.model_id]
    switches_off = [name for name in settings if name not in _VLLM_ONLY_ON]
    return _command_line(model, settings, switches_off)


def for_sglang(llm_config: Any) -> CommandLine:
    """Ray's class takes the model from engine_kwargs, and does not look at model_source."""
    settings = dict(llm_config.engine_kwargs)
    model = settings.pop("model_path", None)
    if not isinstance(model, str | os.PathLike):
        raise Declined("engine_kwargs has no model_path.")
    if llm_config.log_engine_metrics:
        settings["enable_metrics"] = True
    return _command_line(os.fspath(model), settings, switches_off=[])


def _command_line(model: str, settings: dict[str, Any], switches_off: list[str]) -> CommandLine:
    """`switches_off` names the settings for which False is written as --no-NAME."""
    words = [model]
    plain = {}
    for name, given in settings.items():
        value = plain[name] = _plain(name, given)
        if value and (name in _HTTP_SETTINGS or name.startswith("ssl_")):
            raise Declined(
                f"engine_kwargs has {name}, which would change how the replica reaches its server.",
                fix="Take it out. It has no effect behind Ray's ingress.",
            )
        if name.startswith("snapshot_"):
            raise Declined(f"The server has no setting {name}.")
        flag = flag_for(name)
        if value is True:
            words.append(flag)
        elif value is False:
            words += [flag_for(f"no_{name}")] if name in switches_off else []
        elif isinstance(value, list):
            words += [flag, *map(_word, value)] if value else []
        elif value is not None:
            words.append(f"{flag}={_word(value)}")
    return CommandLine(words, plain)


def _plain(name: str, value: Any) -> Any:
    """Return the value as it would be after a trip through JSON, which must not change it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (list, tuple):
        return [_plain(name, item) for item in value]
    if type(value) is dict and all(type(key) is str for key in value):
        return {key: _plain(name, item) for key, item in value.items()}
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise Declined(
        f"{name} in engine_kwargs has a {type(value).__name__} that no flag can express.",
        fix="Use only text, numbers, booleans, lists, and dictionaries whose keys are text.",
    )


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)

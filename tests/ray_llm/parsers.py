"""parsers.py KIND: compares a server's Python API with its flags, and prints what differs."""

import dataclasses
import importlib
import json
import sys

import msgspec

from ray_ckpt.serve.llm.command_line import _command_line
from ray_ckpt.workloads.server.inside import flag_check

KIND = sys.argv[1]
# The last setting of each would not reach the server unchanged.
SETTINGS = {
    "vllm": {"compilation_config": {"mode": 0}, "gpu_memory_utilization": 0.5, "block_size": "16"},
    "sglang": {"mem_fraction_static": 0.5, "quantization": None, "watchdog_timeout": None},
}
# vLLM's API and its flags spell these defaults differently, and vLLM treats both spellings alike.
SAME_IN_EFFECT = {
    "mm_device_do_normalize": (True, None),
    "enable_lora": (False, None),
    "reasoning_parser_plugin": (None, ""),
}


def defaults_of_the_api():
    if KIND == "sglang":
        from sglang.srt.server_args import ServerArgs

        made = ServerArgs(model_path="any-model")
        is_struct = isinstance(made, msgspec.Struct)
        fields = msgspec.structs.fields(made) if is_struct else dataclasses.fields(made)
        return {field.name: getattr(made, field.name) for field in fields}
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import FrontendArgs

    return vars(FrontendArgs()) | vars(AsyncEngineArgs(model="/"))


frontend = importlib.import_module(f"{KIND}_ext.inside.frontend")
parsed = frontend.private.parse_flags([])
if KIND == "vllm":  # `vllm serve` makes its engine's arguments from the parsed ones like this
    import argparse

    from vllm.engine.arg_utils import AsyncEngineArgs

    parsed |= vars(AsyncEngineArgs.from_cli_args(argparse.Namespace(**parsed | {"model": "/"})))
differing = {
    name: [repr(value), repr(parsed[name])]
    for name, value in defaults_of_the_api().items()
    if name in parsed and name != "model" and parsed[name] != value
    if SAME_IN_EFFECT.get(name) != (value, parsed[name])
}
line = _command_line("any-model", SETTINGS[KIND], [])
misread = flag_check.misread(
    line.words, line.settings, frontend.TABLE, frontend.private.parse_flags
)
print(json.dumps({"defaults": differing, "misread": misread}))

"""Describes the parser of `vllm serve`."""

import argparse
import tempfile

from ray_ckpt.workloads.server.grammar import Grammar
from ray_ckpt.workloads.server.inside import describe
from vllm_ext.inside import private

# Their defaults come from the environment, or from chance.
_VARYING = ("log_error_stack", "mm_shm_cache_buffer_name")


def grammar() -> Grammar:
    top, serve = private.parsers()
    described = describe.describe(serve, _VARYING)
    negatable = [name[5:] for name in described.flags if name.startswith("--no-")]
    return Grammar(described.flags, described.defaults, negatable if _reads_false(top) else [])


def _reads_false(top: argparse.ArgumentParser) -> bool:
    """vLLM means `key: false` in a --config file to be --no-key, but 0.35.0 drops it."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        config.write("enable-prefix-caching: false")
        config.flush()
        parsed = top.parse_args(["serve", "model", "--config", config.name])
    return parsed.enable_prefix_caching is False


def check(flags: list[str]) -> None:
    private.parsers()[0].parse_args(["serve", *flags])


if __name__ == "__main__":
    describe.main(grammar, check)

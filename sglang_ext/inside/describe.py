"""Describes SGLang's parser."""

from ray_ckpt.workloads.server.grammar import Grammar
from ray_ckpt.workloads.server.inside import describe
from sglang_ext.inside import private

# SGLang looks at whether these were typed, so their default is not the same as leaving them out.
_NOTICED = ("radix_eviction_policy", "fuseep_mode")


def grammar() -> Grammar:
    parser, switches, refused = private.command_line()
    described = describe.describe(parser, _NOTICED)
    return Grammar(described.flags, described.defaults, switches, refused)


if __name__ == "__main__":
    private.load_plugins()  # they can add choices
    describe.main(grammar, private.check_flags)

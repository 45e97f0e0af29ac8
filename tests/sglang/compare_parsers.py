"""compare_parsers.py GRAMMAR FOLDER: our reading of each flag against SGLang's, in its environment.

Prints how many command lines were compared, and those on which the two differ.
"""

import contextlib
import io
import json
import logging
import sys
from pathlib import Path

import msgspec

from ray_ckpt.workloads.server.errors import WrongFlags
from ray_ckpt.workloads.server.grammar import Grammar
from sglang_ext import flags
from sglang_ext.inside import private

CONFIGS = [
    "tp-size: 2\nenable-metrics: true\nsleep-on-idle: false",
    "tensor-parallel-size: 2",
    "tp_size: 2",
    "cuda-graph-bs-decode: [1, 2, 4]\nlora-target-modules: []",
    "json-model-override-args: {a: 1}\nmem-fraction-static: 0.50",
    "lora-paths: [a=b]",
    "dtype: null",
    "context-length: true",
    "- a list",
    "a: [",
    "",
]


def command_lines(grammar, folder):
    for option, flag in grammar.flags.items():
        values = ["3", "0.5", "-1", "4k", "word", '{"a": 1}', *(flag.choices or ())[:2]]
        yield from ([option], [option[:-2]], [option, "3", "4"], [f"{option}=3"])
        yield from ([option, value] for value in values)
    for at, text in enumerate(CONFIGS):
        path = folder / f"{at}.yaml"
        path.write_text(text)
        yield from (["--config", str(path)], ["--tp=4", "--config", str(path), "--dtype", "half"])
    yield from (["--config"], ["--config", "absent.yaml"], ["stray"], ["--"], ["-x"], ["--t", "1"])


def main():
    grammar = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Grammar)
    parser, _, _ = private.command_line()
    parser.format_usage = parser.format_help = str  # of 700 flags, for each error
    logging.disable()
    merger = sys.modules[next(name for name in sys.modules if name.endswith("args_config_parser"))]

    def theirs(argv):
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                if "--config" in argv:
                    argv = merger.ConfigArgumentMerger(parser).merge_config_with_args(argv)
                return vars(parser.parse_args(argv))
        except (SystemExit, Exception):
            return None

    count, differences, meanings = 0, [], {}
    for words in command_lines(grammar, Path(sys.argv[2])):
        argv, count = ["--model-path", "m", *words], count + 1
        expected = theirs(argv)
        try:
            ours = flags.parse(argv, grammar)
        except WrongFlags:
            if expected is not None:
                differences.append(["only SGLang accepts", words])
            continue
        # What we let pass and SGLang does not, it must get as it is, to reject it.
        if theirs(ours.words()) != expected:
            differences.append(["passed on as something else", words])
        if meanings.setdefault(repr(sorted(ours.values.items())), expected) != expected:
            differences.append(["shares a snapshot with other settings", words])
    print(json.dumps({"count": count, "differences": differences}))


if __name__ == "__main__":
    main()

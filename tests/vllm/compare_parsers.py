"""compare_parsers.py GRAMMAR FOLDER: our reading of each flag against vLLM's, in its environment.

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
from vllm_ext import flags
from vllm_ext.inside import private

CONFIGS = [
    "tensor-parallel-size: 2\nenforce_eager: true\nenable-prefix-caching: false",
    "enable_prefix_caching: false",
    "model: other\nserved-model-name: [a, b]\nlora-target-modules: []",
    "compilation-config: {mode: 0}\nmax-model-len: 4k",
    "tokenizer: null",
    "- a list",
    "",
]
LINES = """
-O3 | -O 1 | -O=0 | -Ofast | -O | --max_model_len=2K | --max-model-len 1.5K | --max-model-len AUTO
-cc.mode=0 | -cc.mode 3 | --compilation_config.mode=0 -cc {"mode":3} | -cc.mode | --nope.a=1
-cc.cudagraph_capture_sizes+ 1,2 -cc.cudagraph_capture_sizes+=4 | -cc.mode=0 -cc.mode=3
-cc.mode=3 -cc.mode=0 | --hf-overrides.a.b=1k | --hf-overrides {"a":1} | --hf-overrides {"a":1.0}
--model other | stray | --config | --tokenizer=a_b.c | --lora-modules a=b c=d | --seed -1
"""


def command_lines(grammar, folder):
    for option, flag in grammar.flags.items():
        values = ["3", "0.5", "4k", "None", '{"a": 1}', *(flag.choices or ())[:2]]
        yield from (["m", *words] for words in ([option], [option[:-2]], [f"{option}=3"]))
        if flag.nargs != 0:
            yield from (["m", option, value] for value in values)
    for line in LINES.strip().replace("\n", "|").split("|"):
        yield ["m", *line.split()]
    for at, text in enumerate(CONFIGS):
        (path := folder / f"{at}.yaml").write_text(text)
        yield from (["--config", str(path)], ["m", "-tp=4", "--config", str(path), "--seed=1"])
    yield from ([], ["--model=m"], ["--seed", "1", "--model", "m"], ["--seed", "1", "m"])


def main():
    grammar = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=Grammar)
    top, serve = private.parsers()
    serve.format_usage = serve.format_help = str  # of 400 flags, for each error
    logging.disable()

    def theirs(argv):
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                found = vars(top.parse_args(["serve", *argv]))
        except (SystemExit, Exception):
            return None
        found["model"] = found.pop("model_tag") or found["model"]
        return repr(sorted(found.items()))

    count, differences, meanings = 0, [], {}
    for argv in command_lines(grammar, Path(sys.argv[2])):
        expected, count = theirs(argv), count + 1
        try:
            ours = flags.parse(argv, grammar)
        except WrongFlags:
            if expected is not None:
                differences.append(["only vLLM accepts", argv])
            continue
        model = ours.values.get("model", grammar.defaults["model"])
        if theirs([model, *ours.words(without=["model"])]) != expected:
            differences.append(["passed on as something else", argv])
        if meanings.setdefault(repr(sorted(ours.values.items())), expected) != expected:
            differences.append(["shares a snapshot with other settings", argv])
    print(json.dumps({"count": count, "differences": differences}))


if __name__ == "__main__":
    main()

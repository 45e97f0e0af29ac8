"""Compares a launcher's table of flags with the server's real parser, in the server's environment.

Usage: compare_parsers.py PACKAGE COMMAND_LINE... It prints its findings as one line of JSON.
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
from unittest import mock

from ray_ckpt.workloads.server.errors import WrongFlags
from ray_ckpt.workloads.server.flags import read
from ray_ckpt.workloads.server.inside import flag_check


def compare(python, package, command_lines, folder):
    """Run this script with the server's Python."""
    env = {**os.environ, "RAY_CKPT_RUN_DIR": str(folder)}
    output = subprocess.check_output([python, "-P", __file__, package, *command_lines], env=env)
    return json.loads(output.splitlines()[-1])


def real_parser(parse):
    method = argparse.ArgumentParser.parse_known_args
    with mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=method
    ) as spy:
        parse([])
    return spy.call_args.args[0]


def spellings(actions):
    """Each flag and each abbreviation that argparse accepts, with the flag's full name."""
    for option in actions:
        yield option, option
        for end in range(len(option) - 1, 2, -1):
            if sum(other.startswith(option[:end]) for other in actions) > 1:
                break
            yield option[:end], option


def misread(actions, table):
    for spelling, option in spellings(actions):
        action = actions[option]
        turns_off = option in getattr(action, "negative_option_strings", ())
        expected = action.dest if action.dest in table.fields and not turns_off else None
        try:
            flags = read([spelling], table) if spelling != "--config" else read([], table)
            found = next((field for field in table.fields if flags.given(field)), None)
        except WrongFlags as error:
            found = str(error)
        if found != expected:
            yield spelling, expected, found


def main(package, *command_lines):
    table = importlib.import_module(f"{package}.flags").TABLE
    parse = importlib.import_module(f"{package}.inside.private").parse_flags
    actions = real_parser(parse)._option_string_actions
    defaults = parse([])
    checked = {}
    for line in command_lines:
        words, obstacle = flag_check.check(read(line.split(), table).words(), table, parse)
        checked[line] = {"obstacle": obstacle, "words": words}
    findings = {
        "spellings": len(list(spellings(actions))),
        "misread": list(misread(actions, table)),
        "defaults": {field: defaults[field] for field in table.fields if field in defaults},
        "unsupported": [
            flag for flag in table.added_if_supported if flag.partition("=")[0] not in actions
        ],
        "checked": checked,
    }
    print(json.dumps(findings, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])

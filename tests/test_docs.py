"""The manual's links lead somewhere, and its examples work.

The examples that need a server, Ray or a GPU are run beside the other tests that need the same.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ray_ckpt
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server.spec import settings_for
from tests.support.manual import PAGES, PROJECT, blocks, opening_example, text_of

# Each of these checks its own result.
PYTHON_EXAMPLES = {
    "architecture": opening_example("docs/architecture.md"),
    "glossary": opening_example("docs/glossary.md"),
    "options": opening_example("docs/options.md"),
    "randomness": opening_example("docs/randomness.md"),
    "staleness": opening_example("docs/staleness.md"),
    "credentials": blocks("docs/staleness.md", "python")[1],
}


def run_script(script, **env):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, **env}
    done = subprocess.run(["bash", "-euc", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def anchors_of(path):
    """The anchors that GitHub gives to the headings of a page."""
    prose = re.sub(r"^```.*?^```", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def require_target(path, anchor):
    assert path.exists(), path
    assert not anchor or anchor in anchors_of(path), f"{path} has no heading for #{anchor}"


def test_every_page_opens_with_an_example_that_a_test_runs():
    tests = "".join(path.read_text() for path in PROJECT.glob("tests/**/test_*.py"))
    assert set(re.findall(r'opening_example\("(\S+)"\)', tests)) == set(PAGES)


def test_links_between_pages_lead_somewhere():
    for page in (PROJECT / name for name in [*PAGES, "CHANGELOG.md"]):
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            require_target(page.parent / target if target else page, anchor)


def test_the_pages_that_messages_and_comments_name_exist():
    folders = ("ray_ckpt", "sglang_ext", "vllm_ext", "benchmarks", "examples")
    files = [path for folder in folders for path in (PROJECT / folder).rglob("*")]
    source = "".join(path.read_text() for path in files if path.suffix in (".py", ".yaml"))
    mentions = re.findall(r"\b(docs/[\w-]+\.md)#?([\w-]*)", source)
    assert mentions
    for page, anchor in mentions:
        require_target(PROJECT / page, anchor)


def test_the_table_of_options_has_every_option_as_each_front_end_spells_it():
    launcher = settings_for("vllm", FrontEnd.LAUNCHER)
    command = settings_for("command", FrontEnd.COMMAND)
    expected = {
        (
            name,
            FrontEnd.LAUNCHER.spell(name) if name in launcher else "",
            FrontEnd.COMMAND.spell(name) if name in command else "",
        )
        for name in {*launcher, *command}
    }
    table = text_of("docs/options.md").partition("## All options")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:4] for line in table.splitlines() if line.startswith("| `")]
    assert {tuple(cell.strip(" `") for cell in row) for row in rows} == expected


@pytest.mark.parametrize("name", PYTHON_EXAMPLES)
def test_a_python_example_runs(name, folder):
    assert "assert" in PYTHON_EXAMPLES[name]
    exec(PYTHON_EXAMPLES[name], {"__name__": "__main__"})


def test_the_doctor_restores_through_a_chosen_store(tmp_path):
    script = opening_example("docs/storage.md")
    assert f"captured into {tmp_path}/snapshots," in run_script(script, HOME=str(tmp_path))
    # Two more pages open with the last command of that script.
    assert script.endswith("\n" + opening_example("docs/support.md"))
    assert script.endswith("\n" + opening_example("docs/troubleshooting.md"))


def test_the_references_commands_run():
    output = run_script(opening_example("docs/reference.md"))
    assert ray_ckpt.__version__ in output
    assert "--older-than" in output


def test_the_command_for_contributors_is_the_one_that_ci_runs():
    assert text_of(".ci/run").endswith("exec " + opening_example("CONTRIBUTING.md"))

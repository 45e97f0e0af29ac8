"""Reads the examples of the manual. A page is named by its path, such as "docs/engine.md"."""

import re
import shlex
import textwrap
from pathlib import Path

PROJECT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(f"docs/{it.name}" for it in PROJECT.glob("docs/*.md")),
]


def text_of(page):
    return (PROJECT / page).read_text()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def opening_example(page):
    """The page's first block of code, whether it is fenced or indented.

    tests/test_docs.py requires that a test calls this for each page, with the page's name written
    out. That test must run the example.
    """
    fenced, indented = re.search(
        r"^```\w*\n([\s\S]*?)^```|\n\n((?:    .*\n)+)", text_of(page), re.MULTILINE
    ).groups()
    return fenced or textwrap.dedent(indented)


def commands(script):
    """The words of each command in a shell script that has no variables or pipes."""
    lines = script.replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]

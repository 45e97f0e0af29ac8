import re
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs/staleness.md").read_text()


@pytest.mark.parametrize("source", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=len)
def test_the_examples_run(source, tmp_path, monkeypatch):
    assert "assert" in source
    monkeypatch.chdir(tmp_path)
    exec(source, {"__name__": "__main__"})

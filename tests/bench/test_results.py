"""The command `python -m benchmarks`, its records, and the chart that is drawn from them."""

import importlib
import json
import shutil
import sys

import pytest

from benchmarks import __main__ as command
from benchmarks import records
from benchmarks.shared import PROJECT


def test_the_chart_shows_the_current_results():
    chart = (PROJECT / "docs/start.svg").read_text()
    for server in ("sglang", "vllm"):
        record = json.loads((records.CURRENT / f"server_start-{server}.json").read_text())
        assert f"ray-ckpt {record['versions']['ray-ckpt']}" in chart
        for seconds in record["results"]["first_token"].values():
            assert f"<!-- {seconds:.3g} s -->" in chart, "Run: python -m benchmarks chart"


@pytest.fixture
def run(monkeypatch):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, words)])
        return command.main()

    return run


@pytest.mark.long
@pytest.mark.parametrize("name", command.MODULES)
def test_every_benchmark_has_help(run, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        run(name, "--help")
    summary = importlib.import_module(command.MODULES[name]).__doc__.splitlines()[0]
    assert summary in capsys.readouterr().out


@pytest.mark.long
def test_a_run_is_recorded_and_drawn_unless_it_failed(run, tmp_path, monkeypatch):
    current = shutil.copytree(records.CURRENT, tmp_path / "results")
    monkeypatch.setattr(records, "CURRENT", current)
    monkeypatch.setattr("benchmarks.chart.CHART", tmp_path / "chart.svg")
    monkeypatch.setattr(sys, "argv", ["benchmarks", "server_start", "vllm", f"--work={tmp_path}"])
    results = {"model": "TINY", "first_token": {"cold": 12.3, "restore": 4.56}, "restores": 3}
    record = records.describe("server_start-vllm", results)
    assert record["command"] == "python -m benchmarks server_start vllm --work=PATH"

    records.write(record, tmp_path / "run.json")
    assert run("chart", tmp_path / "run.json") == 0
    assert "<!-- 4.56 s -->" in (tmp_path / "chart.svg").read_text()

    records.write(record | {"results": {"failures": ["other tokens"]}}, tmp_path / "run.json")
    with pytest.raises(SystemExit, match="other tokens"):
        run("chart", tmp_path / "run.json")
    assert json.loads((current / "server_start-vllm.json").read_text()) == record

import json
import subprocess
import sys

import pytest

from tests.support.servers import PROJECT

pytestmark = pytest.mark.long


def run(name, *flags):
    argv = [sys.executable, "-m", "benchmarks", f"gateway_{name}", *map(str, flags)]
    return json.loads(subprocess.check_output(argv, cwd=PROJECT))


def test_the_overhead_benchmark_runs():
    results = run("overhead", "--rounds=1", "--requests=5", "--tokens=5")
    assert results["ms to the first byte"]["gateway"] > 0


def test_a_short_run_with_kills_loses_nothing():
    sizes = ["--models=3", "--max-awake=3", "--clients=20", "--seconds=30"]
    results = run("soak", *sizes, "--kill-every=2", "--reload-every=3")
    assert results["kills"] > 0 and results["lost"] == results["violations"] == []
    assert results["reloads that got 200"] and results["reloads that got 409"]


def test_a_trace_is_replayed_and_drawn(tmp_path):
    rows = "".join(f"2024-01-01 00:00:0{second},10,5\n" for second in range(8))
    (trace := tmp_path / "trace.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
    plot = tmp_path / "who.svg"
    assert run("trace", trace, "--models=2", "--max-awake=1", "--plot", plot)["requests"] == 8
    assert "model-2" in plot.read_text()

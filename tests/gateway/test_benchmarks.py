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
    results = run(
        "soak", "--models=3", "--max-awake=2", "--clients=20", "--seconds=20", "--kill-every=2"
    )
    assert results["kills"] > 0 and results["lost"] == []


def test_a_trace_is_replayed_and_drawn(tmp_path):
    rows = "".join(f"2024-01-01 00:00:0{second},10,5\n" for second in range(8))
    (trace := tmp_path / "trace.csv").write_text(f"TIMESTAMP,ContextTokens,GeneratedTokens\n{rows}")
    plot = tmp_path / "who.svg"
    assert run("trace", trace, "--models=2", "--max-awake=1", "--plot", plot)["requests"] == 8
    assert "model-2" in plot.read_text()

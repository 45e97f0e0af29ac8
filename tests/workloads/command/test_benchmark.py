import json
import subprocess
import sys

import pytest

from tests.support.ray_cluster import PROJECT


@pytest.mark.long
def test_the_benchmark_runs():
    argv = [sys.executable, "-m", "benchmarks", "launch", "--requests=20", "--starts=1"]
    results = json.loads(subprocess.check_output(argv, cwd=PROJECT))
    assert results["restored_s"] > 0
    assert results["kept_connection"]["published_ms"] > 0

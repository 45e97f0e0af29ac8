"""A short fault run: one fault of each kind. The benchmark fault_run makes the long one."""

import json
import subprocess
import sys

import pytest

from tests.faults.plan import every_fault


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_no_fault_gives_a_wrong_answer_a_hang_or_a_leak(s3_server, pytestconfig, tmp_path):
    harms, report = {fault.harm for fault in every_fault()}, tmp_path / "report.json"
    flags = [f"--faults={len(harms) + 5}", "--gateway=5", "--jobs=1", "--restores=10"]
    flags.append(f"--s3-port={s3_server.port}")
    command = [sys.executable, "-m", "benchmarks", "fault_run", "--each", f"--output={report}"]
    status = subprocess.call([*command, *flags], cwd=pytestconfig.rootpath)
    summary = json.loads(report.read_text())["results"]
    assert (summary["failures"], status) == ([], 0)
    struck = {
        record["fault"].partition(" at ")[0] for record in summary["records"] if record["struck"]
    }
    assert struck >= {*harms, "kill gateway (gateway)"}

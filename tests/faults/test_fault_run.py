"""A short fault run: one fault of each kind. benchmarks/fault_run.py makes the long one."""

import json
import subprocess
import sys

import pytest

from tests.faults.plan import every_fault


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_no_fault_gives_a_wrong_answer_a_hang_or_a_leak(s3_server, pytestconfig, tmp_path):
    harms, report = {fault.harm for fault in every_fault()}, tmp_path / "report.json"
    flags = [f"--faults={len(harms)}", "--restores=10", f"--s3-port={s3_server.port}"]
    script = pytestconfig.rootpath / "benchmarks/fault_run.py"
    status = subprocess.call([sys.executable, script, *flags, f"--json={report}"])
    summary = json.loads(report.read_text())
    assert (summary["broken"], status) == ([], 0)
    assert {record["fault"].partition(" at ")[0] for record in summary["records"]} == harms
    assert summary["struck"] == len(harms)

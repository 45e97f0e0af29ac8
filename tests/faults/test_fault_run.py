"""A short fault run: one fault of each kind. benchmarks/fault_run.py makes the long one."""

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
    script = pytestconfig.rootpath / "benchmarks/fault_run.py"
    status = subprocess.call([sys.executable, script, *flags, f"--json={report}"])
    summary = json.loads(report.read_text())
    assert (summary["broken"], status) == ([], 0)
    struck = {
        record["fault"].partition(" at ")[0] for record in summary["records"] if record["struck"]
    }
    assert struck >= {*harms, "kill gateway (gateway)"}

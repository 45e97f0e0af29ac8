import json
import sys

import pytest

from ray_ckpt.cli import simulate
from ray_ckpt.cli.main import main
from ray_ckpt.serve.autoscaling.simulator import sampling


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n0,0,5\n60,0,5\n")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ray-ckpt", "simulate", *arguments])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run


def test_json_has_each_policy_with_each_kind_of_start(run):
    status, out, _ = run("trace.csv", "--json", "--restore-s", "1")
    report = json.loads(out)
    rows = {(row["policy"], row["start"]): row for row in report["results"]}
    assert (status, report["requests"], len(rows)) == (0, 2, 6)
    assert rows["ray-default", "cold"]["gpu_seconds"] == pytest.approx(60.15, abs=0.1)
    assert rows["restore-aware", "restore"]["starts"] == 1
    assert rows["restore-aware", "restore"]["wait_p99_s"] == pytest.approx(3, abs=0.11)
    assert rows["restore-aware", "cold"]["starts"] == 0


def test_two_months_are_estimated_from_a_sample_with_progress(run, tmp_path, monkeypatch):
    monkeypatch.setattr(simulate, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(sampling, "PIECE_S", 60)
    rows = (f"{time},0,5\n" for time in range(0, 61 * 86400, 300))
    (tmp_path / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows))
    status, out, err = run("trace.csv", "--json")
    report = json.loads(out)
    rows = {(row["policy"], row["start"]): row for row in report["results"]}
    assert (status, report["requests"], report["estimated"]) == (0, 17568, True)
    assert "Reading: 57%" in err and "Simulating: 50%" in err
    # One never reaches zero replicas. The other starts one for each request but the first.
    assert rows["ray-default", "cold"]["gpu_seconds"] == pytest.approx(61 * 86400, rel=0.01)
    assert rows["restore-aware", "restore"]["starts"] == pytest.approx(17568, rel=0.1)


@pytest.mark.long
def test_a_table_and_a_plot(run, tmp_path):
    status, out, _ = run("trace.csv", "--plot", "chart.png")
    assert status == 0
    assert out.splitlines()[2].split() == ["ray-default", "cold", "60", "0.00", "0.00", "0.0%", "0"]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "Cannot read the trace absent.csv"),
        (["."], "Is a directory"),
        (["trace.csv", "--wait-cost", "-1"], "wait_cost is -1"),
        (["trace.csv", "--restore-s", "nan"], "--restore-s is nan. Give a number"),
        (["trace.csv", "--max-replicas", "9" * 400], "Give a number"),
        (["trace.csv", "--initial-replicas", "9" * 400], "9. Give a whole number from 0 to 8"),
        (["trace.csv", "--slots", "0"], "Give a number"),
        (["trace.csv", "--min-replicas", "9"], "max_replicas is 8"),
        (["trace.csv", "--initial-replicas", "9"], "initial_replicas is 9"),
        (["trace.csv", "--time-unit", "weeks"], "Use one of"),
        (["trace.csv", "--plot", "trace.csv"], "ends in .png"),
        (["trace.csv", "--plot", "absent/chart.png"], "folder does not exist"),
    ],
)
def test_bad_arguments_are_refused(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize(
    ("module", "extra"),
    [("matplotlib.figure", "plot"), ("ray_ckpt.serve.autoscaling.simulator.comparison", "ray")],
)
def test_a_missing_extra_is_named(run, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    status, _, err = run("trace.csv", "--plot", "chart.svg")
    assert status == 1
    assert f"pip install 'ray-ckpt[{extra}]'" in err

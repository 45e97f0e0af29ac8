import shlex
from pathlib import Path

import pytest
import yaml
from ray.serve.config import AutoscalingConfig
from typer.testing import CliRunner

from ray_ckpt.cli.main import app
from ray_ckpt.serve.autoscaling import restore_aware_config
from tests.support.manual import PROJECT, blocks, opening_example

PAGE = "docs/autoscaling.md"


def test_the_python_runs():
    names = {"__name__": __name__}
    exec(opening_example("docs/autoscaling.md"), names)
    exec(blocks(PAGE, "python")[1], names)
    assert names["Model"].bind()
    assert names["config"].policy.policy_kwargs == {"queue_risk": 0.001}


@pytest.mark.filterwarnings("ignore:The `metrics_interval_s`")
def test_the_yaml_is_what_the_function_returns():
    example = yaml.safe_load((PROJECT / "examples/autoscaling.yaml").read_text())
    expected = restore_aware_config(max_replicas=4, target_ongoing_requests=8)
    for written in (
        example["applications"][0]["deployments"][0],
        yaml.safe_load(*blocks(PAGE, "yaml")),
    ):
        assert (
            AutoscalingConfig(**written["autoscaling_config"]).model_dump() == expected.model_dump()
        )


def test_the_command_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("trace.csv").write_text(*blocks(PAGE, "csv"))
    result = CliRunner().invoke(app, shlex.split(*blocks(PAGE, "sh"))[1:], catch_exceptions=False)
    assert result.stdout.startswith("3 requests over 147 s")
    assert Path("chart.png").exists()

"""The check of the flags against a parser that differs from what the launcher's table says."""

import argparse
from pathlib import Path

import pytest

from ray_ckpt.workloads.server.flags import FlagTable, read
from ray_ckpt.workloads.server.inside.flag_check import check

TABLE = FlagTable(
    fields={"model", "api_key", "nnodes"},
    aliases={},
    model_field="model",
    added_if_supported={"--fast": "fast", "--retired": "retired"},
)


def parse(words):
    parser = argparse.ArgumentParser()
    parser.add_argument("--api-key", "--password")
    parser.add_argument("--nnodes", "--hosts", default="1")
    parser.add_argument("--fast", action="store_true")
    parser.add_argument("--config")
    return vars(parser.parse_args(words))


@pytest.fixture(autouse=True)
def run_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_CKPT_RUN_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("words", "flag"),
    [(["--password", "SECRET"], "--api-key"), (["--nnodes=1", "--hosts=2"], "--nnodes")],
)
def test_a_spelling_that_the_table_lacks_is_an_obstacle(words, flag):
    _, obstacle = check(["m", *words], TABLE, parse)
    assert flag in obstacle and "SECRET" not in obstacle


def test_an_added_flag_is_left_out_where_the_server_lacks_it():
    assert check(["m", "--nnodes=1", "--fast", "--retired"], TABLE, parse) == (
        ["m", "--nnodes=1", "--fast"],
        None,
    )


def test_the_server_gets_the_config_file_without_its_secrets(tmp_path):
    (config := tmp_path / "mine.yaml").write_text("fast: false\napi_key: SECRET\nnnodes: 1")
    flags = read(["m", "--config", str(config)], TABLE).without(["api_key"])
    words, obstacle = check(flags.words(), TABLE, parse)
    assert obstacle is None
    assert Path(words[-1]).read_text() == "fast: false\nnnodes: 1\n"

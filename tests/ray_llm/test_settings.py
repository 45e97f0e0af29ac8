"""What becomes of an LLMConfig. These tests need neither server, so they use a look-alike."""

import math
import os
import sys
from bisect import bisect_left
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies

from ray_ckpt.serve.llm import command_line, environment, metrics, placement
from ray_ckpt.workloads.server.errors import Declined


def config(source="org/model", metrics=True, **engine_kwargs):
    loading = SimpleNamespace(model_id="chat", model_source=source)
    return SimpleNamespace(
        model_loading_config=loading, engine_kwargs=engine_kwargs, log_engine_metrics=metrics
    )


def test_vllms_keywords_become_flags_in_their_order():
    line = command_line.for_vllm(
        config(
            seed=-1,
            enforce_eager=True,
            enable_prefix_caching=False,
            disable_log_stats=False,
            quantization=None,
            distributed_executor_backend="ray",
            cudagraph_capture_sizes=(1, 2),
            hf_overrides={"a": [True]},
            chat_template=Path("/a b"),
        )
    )
    assert line.words == [
        *("org/model", "--seed=-1", "--enforce-eager", "--no-enable-prefix-caching"),
        *("--cudagraph-capture-sizes", "1", "2", '--hf-overrides={"a": [true]}'),
        *("--chat-template=/a b", "--served-model-name", "chat"),
    ]
    # What gave no flag is still compared with the parser's default.
    assert line.settings.keys() >= {"quantization", "disable_log_stats"}
    assert command_line.for_vllm(config(source=None)).words == ["chat"]


def test_sglang_takes_its_model_from_the_keywords():
    assert command_line.for_sglang(config(model_path="m")).words == ["m", "--enable-metrics"]
    assert command_line.for_sglang(config(metrics=False, model_path="m")).words == ["m"]
    with pytest.raises(Declined, match="no model_path"):
        command_line.for_sglang(config())


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"source": "s3://bucket/secret"}, "from a bucket"),
        ({"source": SimpleNamespace(bucket_uri="s3://secret")}, "from a bucket"),
        ({"hf_overrides": lambda it: it}, "hf_overrides in engine_kwargs has a function"),
        ({"hf_overrides": {"id2label": {0: "secret"}}}, "keys are text"),
        ({"api_key": ["secret"]}, "has api_key"),
        ({"served_model_name": "secret"}, "does not allow served_model_name"),
        ({"snapshot_mode": "off"}, "no setting snapshot_mode"),
    ],
)
def test_what_has_no_flag_is_declined_by_its_name(given, said):
    with pytest.raises(Declined, match=said) as error:
        command_line.for_vllm(config(**given))
    assert "secret" not in str(error.value)


def test_the_replica_takes_the_gpus_of_bundles_that_must_share_a_node():
    options = {
        "placement_group_bundles": [{"CPU": 1, "GPU": 1, "kind": 0.5}, {"GPU": 1, "kind": 0.5}],
        "placement_group_strategy": "STRICT_PACK",
        "ray_actor_options": {"num_cpus": 1},
    }
    assert placement.with_gpus_in_replica(options) == options | {
        "placement_group_bundles": [{"CPU": 1, "GPU": 2, "kind": 1}],
        "ray_actor_options": {"num_cpus": 1, "num_gpus": 2},
    }
    with pytest.raises(Declined, match="STRICT_PACK"):
        placement.with_gpus_in_replica(options | {"placement_group_strategy": "PACK"})


@given(strategies.lists(strategies.floats(0, 50)))
def test_a_relayed_histogram_has_the_same_buckets_and_sum(values):
    bounds = [0, 0.5, 1, 10, math.inf]
    counts = [sum(value <= bound for value in values) for bound in bounds]
    relayed = list(metrics.observations(bounds, counts, sum(values)))
    assert [bisect_left(bounds, it) for it in relayed] == [
        bisect_left(bounds, it) for it in sorted(values)
    ]
    assert sum(relayed) == pytest.approx(sum(values), abs=1e-9)


def test_the_server_gets_rays_variables_but_not_those_that_an_import_set(monkeypatch):
    monkeypatch.setattr(environment, "VARIABLES_AT_FIRST", dict(os.environ))
    monkeypatch.setattr(environment, "PATH_AT_FIRST", list(sys.path))
    monkeypatch.setenv("BY_IMPORT", "1")
    monkeypatch.setenv("BY_BOTH", "import")
    monkeypatch.syspath_prepend("/by/import")
    effects = environment.ImportEffects()
    monkeypatch.setenv("BY_BOTH", "ray")
    with effects.undone():
        assert (os.environ.get("BY_IMPORT"), os.environ["BY_BOTH"]) == (None, "ray")
        assert "/by/import" not in sys.path
    assert (os.environ["BY_IMPORT"], sys.path[0]) == ("1", "/by/import")

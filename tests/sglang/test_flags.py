"""How the launcher reads SGLang's flags."""

import pytest

from ray_ckpt.workloads.server.backend import Backend
from ray_ckpt.workloads.server.errors import Declined, WrongFlags
from sglang_ext import plan
from sglang_ext.flags import TABLE
from tests.sglang.servers import BIN
from tests.support.compare_parsers import compare


@pytest.fixture
def make(monkeypatch):
    monkeypatch.setattr(Backend, "version", lambda _: "1.0.1")

    def make(*argv):
        return plan.make(["--model-path=/m", *argv], None, roots={})

    return make


@pytest.mark.slow
@pytest.mark.long
def test_the_table_agrees_with_sglangs_parser(installed, make, tmp_path):
    (config := tmp_path / "c.yaml").write_text("dtype: half\nsleep-on-idle: false\ntp-size: 2")
    line = f"m --config {config} --log-requests --tp 1"
    found = compare(BIN / "python", "sglang_ext", [line], tmp_path)

    assert found["misread"] == found["unsupported"] == [] and found["spellings"] > 2000
    assert found["checked"][line]["obstacle"] is None
    defaults = found["defaults"]
    before_1_0 = {
        "smg_grpc_mode",
        "keep_mm_feature_on_device",
        "enable_flashinfer_allreduce_fusion",
    }
    without_default = {"enable_dp_attention"}
    assert TABLE.fields - defaults.keys() == before_1_0 | without_default
    written_out = [f"--{field}={it}" for field, it in defaults.items() if type(it) in (int, str)]
    explicit = make(*written_out, "--model-path=/m", "--enable-trace", "--random-seed=1")
    implicit = make("--enable-trace", "--random-seed=1")
    assert explicit.fields == implicit.fields
    assert explicit.launch.host_ports == implicit.launch.host_ports


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--tp-size 2 --device cpu", "--tp-size=2 --device=cpu"),
        ("--model-type llm --model /m --revision main", ""),
        ("--host :: --port 1 --api-key a --admin-api-key b --random-seed 1", ""),
        ("--dtype half --port 1 --sleep-on-idle", "--por=2 --dtype half --sleep-on-idle"),
    ],
)
def test_the_same_meaning_is_the_same_snapshot(make, one, other):
    assert make(*one.split()).identity == make(*other.split()).identity


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("--context-length 32k", "--context-length 32Ki"),
        ("--served-model-name a", "--served-model-name b"),
        ("--cuda-graph-bs-decode 1 2", "--cuda-graph-bs-decode 12"),
        ("--radix-eviction-policy lru", ""),
        ("--enable-metrics", ""),
        ("--dtype half --dtype auto", "--dtype float --dtype auto"),
        ("--dtype half --dtyp auto", "--dtyp auto --dtype half"),
    ],
)
def test_another_meaning_is_another_snapshot(make, one, other):
    assert make(*one.split()).identity != make(*other.split()).identity


def test_a_config_file_counts_by_its_content(make, tmp_path):
    def planned(text, *more):
        (config := tmp_path / "c.yaml").write_text(text)
        return make("--config", str(config), *more)

    texts = ["", "dtype: half", "dtype: auto", "x: true", "x: false", "x: 'False'", "x: [1, 2]"]
    texts += ["x: {limit: .inf}", "x: {limit: null}", "x: {true: 1}"]
    assert len({repr(planned(text).identity) for text in texts}) == len(texts)
    per_launch = "\ufeffhost: 0.0.0.0\r\nport: 1\r\n"
    assert planned(per_launch).identity == make().identity
    fields = planned(per_launch, "--port=2").fields
    assert (fields["host"], fields["port"]) == ("0.0.0.0", 2)
    with pytest.raises(Declined, match="--config nnodes spreads"):
        planned("nnodes: 2")


def test_a_config_file_may_name_the_working_folder_itself(make, tmp_path):
    (config := tmp_path / "c.yaml").write_text(f"tokenizer-path: {tmp_path}\ndtype: half")
    chosen = plan.make(["/m", "--config", str(config)], None, {"app": str(tmp_path)})
    assert str(tmp_path) not in repr(chosen.flags_for_engine(chosen.launch.inside))


@pytest.mark.parametrize(
    "flag", ["--model-path=model", "--lora-paths=a=model", "--model=./absent", "--chat-templ=model"]
)
def test_a_relative_path_means_another_file_in_another_folder(make, tmp_path, monkeypatch, flag):
    identities = []
    for name in ("a", "b"):
        (tmp_path / name / "model").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        identities.append(make(flag).identity)
    assert identities[0] != identities[1]


def test_secrets_stay_out_of_what_the_engine_starts_with(make, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "SECRET-1")
    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "SECRET-2")
    config = tmp_path / "c.yaml"
    config.write_text("api-key: SECRET-3\nssl_keyfile_password: SECRET-4\ndtype: half")
    tls = [f"--ssl-keyfile={config}", f"--ssl-certfile={config}"]
    chosen = make("--config", str(config), "--api-k", "SECRET-5", *tls)
    started_with = (chosen.launch, chosen.flags, chosen.identity, chosen.shown_flags)
    assert "SECRET-" not in repr(started_with)
    assert (chosen.fields["api_key"], chosen.fields["admin_api_key"]) == ("SECRET-5", "SECRET-2")
    assert chosen.withheld["HF_TOKEN"] == "SECRET-1"


@pytest.mark.parametrize(
    "flag", ['--model-loader-extra-config={"key": "SECRET"}', "--apikey=SECRET", "-hf_token=SECRET"]
)
def test_json_or_a_misspelt_secret_counts_without_being_shown(make, flag):
    one, other = (make(flag.replace("SECRET", f"SECRET-{n}")) for n in "12")
    assert one.identity != other.identity
    assert "SECRET-" not in repr(one.identity)


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        (["--ssl-key", "SECRET"], "--ssl-key is short for several"),
        (["--api-key", "SECRET", "SECRET"], "--api-key takes one value"),
        (["--api-key=a", "SECRET"], "--api-key is followed by"),
        (["--api-key", "--port=1"], "--api-key needs a value"),
        (["--api-key", "-SECRET"], "--api-key needs a value"),
        (["--dtype", "half", "--api-key SECRET"], "not the name of one flag"),
        (["--api-key:SECRET"], "not the name of one flag"),
        (["--api-key.member", "SECRET"], "--api-key.member sets a member"),
        (["--port", "SECRET"], "--port takes a whole number"),
        (["--config", "absent.yaml"], "cannot read absent.yaml"),
    ],
)
def test_a_doubt_is_named_without_repeating_a_secret(make, argv, named):
    with pytest.raises(WrongFlags, match=named) as error:
        make(*argv)
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        ("--nnodes 2", "--nnodes"),
        ("--pipeline-parallel-size 2", "--pipeline-parallel-size"),
        ("--pp 2", "--pp"),
        ("--enable-eplb", "--enable-eplb"),
        ("--dwdp-size=2", "--dwdp-size"),
        ("--enable-hicache", "--enable-hicache"),
        ("--tokenizer-worker-num 4", "--tokenizer-worker-num"),
        ("--disaggregation-mode decode", "--disaggregation-mode"),
        ("--enable-memory-saver", "--enable-memory-saver"),
        ("--weight-cache-mode client", "--weight-cache-mode"),
        ("--log-requests-target stdout /logs", "--log-requests-target"),
        ("--mm-feature-transport cuda_ipc", "--mm-feature-transport cuda_ipc"),
        ("--device xpu", "--device xpu"),
        ("--model-path s3://bucket/model", "s3://"),
        ("--model-type diffusion", "--model-type diffusion"),
    ],
)
def test_what_a_snapshot_cannot_honour_is_named(make, argv, named):
    with pytest.raises(Declined, match=named):
        make(*argv.split())


def test_so_is_a_variable(make, monkeypatch):
    monkeypatch.setenv("SGLANG_RUST_SERVER", "1")
    with pytest.raises(Declined, match="SGLANG_RUST_SERVER"):
        make()


def test_a_trace_collector_on_this_host_stays_within_reach(make):
    assert make().launch.host_ports == []
    assert make("--enable-trace").launch.host_ports == [4317]
    assert make("--enable-trace", "--otlp-traces-endpoint=otel:4317").launch.host_ports == []

"""Real vLLM, captured once and restored under many launches."""

import os
import re
import signal
import socket
from pathlib import Path

import openai
import pytest

from tests.support import servers
from tests.support.pods import second_pod
from tests.support.servers import MODEL, PATIENCE, gone, greedy, sampled
from tests.support.suspending import check_suspend_and_resume
from tests.support.waiting import eventually
from tests.vllm.servers import INFO, KV_CACHE_BYTES, KV_MARKER, ON_CPU

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def streamed(client):
    chunks = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Name three planets."}],
        temperature=0,
        max_tokens=8,
        logprobs=True,
        stream=True,
    )
    parts = [chunk.choices[0].logprobs for chunk in chunks]
    return [(item.token, item.logprob) for part in parts if part for item in part.content]


def metric(server, name):
    values = re.findall(rf"^{name}{{(.*)}} (\S+)$", server.get("/metrics")[1], re.MULTILINE)
    assert values, name
    return sum(float(value) for _, value in values)


def test_what_is_declined_runs_as_plain_vllm_with_the_reason(normal):
    assert "Starting cold. PROMETHEUS_MULTIPROC_DIR keeps metrics in files" in normal.log
    assert "origin" not in normal.info
    assert (len(normal.tokens), normal.status) == (8, 0)


def test_the_first_launch_serves_what_a_normal_one_does(capture, normal):
    assert capture.first.tokens == normal.tokens
    assert capture.first.status == normal.status
    assert "model.safetensors" in capture.hub.downloads


def test_the_first_launch_says_that_it_is_ready_once_and_last(capture):
    log, ready = capture.first.log, ["Starting vLLM server on http", "Application startup complete"]
    marks = ["Starting vLLM...", "Warming up...", "POST /tokenize", "Taking a snapshot..."]
    places = [*map(log.index, marks), min(map(log.index, ready))]
    assert places == sorted(places)
    assert list(map(log.count, ready)) == [1, 1]
    assert "initialised once more" not in log


def test_the_snapshot_holds_no_key_no_token_and_no_kv_cache(capture):
    harmless = capture.env["HARMLESS"]  # shows that the search can succeed
    unwanted = [*capture.secrets, KV_MARKER]
    assert servers.texts_in(capture.folder / "store", [harmless, *unwanted]) == {harmless}
    assert "Marked the KV cache" in capture.first.log
    assert not any(secret in capture.first.log for secret in capture.secrets)
    assert capture.first.info["size"] < KV_CACHE_BYTES * 1.25  # the processes take 0.9 GB


def test_two_copies_side_by_side(capture, normal, restore):
    one = restore("--api-key", "one", "spare", VLLM_API_KEY="overruled")
    two = restore("--host=0.0.0.0", VLLM_API_KEY="two")
    for server, key in [(one.ready(), "one"), (two.ready(), "two")]:
        assert server.get(INFO, key)[1]["origin"] == "restored"
        assert f":{server.port}\n" in server.log.partition("Starting vLLM server on")[2]
        for name in ("generation_tokens_total", "e2e_request_latency_seconds_count"):
            assert metric(server, f"vllm:{name}") == 0
        assert greedy(server.client(key)) == normal.tokens
        assert metric(server, "vllm:generation_tokens_total") == len(normal.tokens)
        assert metric(server, "vllm:prefix_cache_hits_total") == 0
        assert f'model_name="{MODEL}"' in server.get("/metrics")[1]
        assert streamed(server.client(key)) == normal.tokens

    assert sampled(one.client("spare")) != sampled(two.client("two"))
    for server, wrong in [
        (one, "two"),
        (one, "overruled"),
        (two, "one"),
        (two, capture.secrets[0]),
    ]:
        with pytest.raises(openai.AuthenticationError):
            server.client(wrong).models.list()
    assert one.get(INFO)[0] == 401


@pytest.mark.long
def test_a_seed_repeats_and_no_key_means_none_is_asked_for(restore):
    one, two = restore("--seed", "0"), restore("--seed=0")
    assert sampled(one.ready().client()) == sampled(two.ready().client())
    assert one.get("/v1/models")[0] == 200


def test_a_new_pod_needs_no_weights_and_other_spellings_find_the_snapshot(
    capture, normal, program, tmp_path
):
    (config := tmp_path / "server.yaml").write_text(f"model: {MODEL}\napi_key: yaml\nport: 1")
    flags = ["--config", config, "--dtype", "float32", "--enforce_eager", "--max_model_len=1024"]
    flags += ["--kv-cache-memory-bytes", "1G", "--enable_prompt_tokens_details"]
    flags += ["--revision=main", "--snapshot-mode=require"]
    flags += capture.flags[1 + len(ON_CPU) :]

    with second_pod(program, flags, capture, tmp_path) as server:
        assert greedy(server.client("yaml")) == normal.tokens
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_a_miss_names_what_changed(program, capture, monkeypatch):
    def reason(*flags, **env):
        required = [*capture.flags, "--snapshot-mode=require", "--port=0", *flags]
        done = servers.run(program, required, capture.env | env)
        assert done.returncode == 1
        return done.stderr

    assert "--max-model-len" in reason("--max-model-len=512")
    assert "--seed" in reason("--seed=1")
    assert "VLLM_BATCH_INVARIANT" in reason(VLLM_BATCH_INVARIANT="1")
    monkeypatch.setattr(capture.hub, "commit", "f" * 40)
    assert f"revision of {MODEL}" in reason()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_shuts_it_down_as_it_does_vllm(restore, normal, number):
    server = restore().ready()
    family = server.family()
    server.process.send_signal(number)
    assert server.process.wait(PATIENCE) == normal.status
    assert "Application shutdown complete" in server.log
    assert gone(family) and not server.listens()


def test_when_the_engine_core_is_killed_the_launcher_fails(restore):
    server = restore().ready()
    (core,) = (pid for pid, name in server.family().items() if "EngineCore" in name)
    os.kill(core, signal.SIGKILL)
    assert server.process.wait(PATIENCE) == 1
    assert "engine has died" in server.log


def test_tls_belongs_to_the_launch_and_a_killed_launcher_leaves_nothing(restore, tmp_path):
    certificate = servers.make_certificate(tmp_path)
    files = ["--ssl-certfile=cert.pem", "--ssl-keyfile=key.pem", "--ssl-ca-certs=cert.pem"]
    server = restore(*files, "--ssl-cert-reqs=2").ready()
    assert server.models_over_tls(certificate, present=True) == [MODEL]
    with pytest.raises(OSError):
        server.models_over_tls(certificate, present=False)
    family = server.family()
    server.process.kill()
    eventually(lambda: gone(family))


def test_a_port_in_use_is_found_before_anything_starts(program, capture):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = servers.run(
            program, [*capture.flags, f"--port={taken.getsockname()[1]}"], capture.env
        )
    assert (done.returncode, "Address already in use" in done.stderr) == (3, True)


@pytest.mark.long
def test_a_wrong_flag_gets_vllms_own_error(program, capture):
    flags = [*capture.flags, "--snapshot-mode=create", "--dtype=float3"]
    done = servers.run(program, flags, capture.env)
    assert done.returncode == 2
    assert "vllm serve: error: argument --dtype: invalid choice: 'float3'" in done.stderr


@pytest.mark.long
def test_embeddings(new_node, tiny_model, launch):
    flags = [tiny_model, "--served-model-name", MODEL, *ON_CPU, "--host=127.0.0.1"]
    env = servers.node(new_node())
    answers = []
    for origin in ("captured", "restored"):
        server = launch([*flags, "--runner=pooling"], env).ready()
        assert server.get(INFO)[1]["origin"] == origin, server.log[-3000:]
        answers.append(server.client().embeddings.create(model=MODEL, input="a b").data)
        server.close()
    assert answers[0] == answers[1]


def test_suspend_and_resume(normal, restore):
    check_suspend_and_resume(restore("--api-key=key"), normal.tokens, "key")

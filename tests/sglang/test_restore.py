"""Real SGLang, captured once and restored under many launches."""

import os
import re
import signal
import socket
from pathlib import Path

import openai
import pytest

from tests.sglang import servers
from tests.support.pods import second_pod
from tests.support.servers import MODEL, PATIENCE, gone, greedy, make_certificate, sampled, texts_in
from tests.support.suspending import check_suspend_and_resume, tell
from tests.support.tiny_model import write as write_model
from tests.support.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def test_without_privileges_it_serves_cold_and_says_why(cold):
    assert cold.info["snapshot"]["origin"] == "cold"
    assert "started cold" in cold.log and "cannot make a sandbox" in cold.log
    assert len(cold.tokens) == 8
    assert cold.status == 0


def test_the_first_launch_serves_what_a_cold_server_does(capture, cold):
    assert capture.first.tokens == cold.tokens
    assert capture.first.status == cold.status
    assert "model.safetensors" in capture.hub.downloads


def test_the_first_launch_reports_its_steps_and_is_ready_once(capture):
    log = capture.first.log
    marks = ["Starting SGLang...", "Warming up...", "POST /v1/tokenize"]
    marks += ["Taking a snapshot...", "Uvicorn running on", "fired up and ready to roll"]
    assert [log.index(mark) for mark in marks] == sorted(map(log.index, marks))
    assert "initialised once more" not in log
    assert log.count("fired up") == log.count("Uvicorn running on") == 1
    assert f"running on http://127.0.0.1:{capture.first.info['port']} " in log


def test_no_key_or_token_is_in_the_snapshot_or_the_log(capture):
    harmless = capture.env["HARMLESS"]  # shows that the search can succeed
    assert texts_in(capture.folder / "store", [*capture.secrets, harmless]) == {harmless}
    assert not any(secret in capture.first.log for secret in capture.secrets)


def test_two_copies_side_by_side(capture, cold, restore):
    one = restore("--api-key", "one", "--admin-api-key", "root")
    two = restore("--api-key=two", "--host", "0.0.0.0")
    one.ready(), two.ready()

    assert greedy(one.client("one")) == greedy(two.client("two")) == cold.tokens
    assert sampled(one.client("one")) != sampled(two.client("two"))
    for server, wrong in [(one, "two"), (two, "one"), (one, capture.secrets[0])]:
        with pytest.raises(openai.AuthenticationError):
            server.client(wrong).models.list()
    assert one.get("/flush_cache", "one")[0] == 401
    assert one.get("/flush_cache?timeout=60", "root")[0] == 200
    assert two.get("/flush_cache?timeout=60", "two")[0] == 200

    infos = one.get("/server_info", "one")[1], two.get("/server_info", "two")[1]
    for info, server, host in zip(infos, (one, two), ("127.0.0.1", "0.0.0.0"), strict=True):
        assert info["snapshot"]["origin"] == "restored"
        assert info["startup_time"] == capture.first.info["startup_time"]
        for reported in (info, info["internal_states"][0]):
            assert (reported["host"], reported["port"]) == (host, server.port)
            assert reported["random_seed"] == info["random_seed"]
        assert f"--port {server.port}" in info["launch_command"]
        assert not re.search(r"\b(one|two|root)\b", info["launch_command"])
    assert infos[0]["random_seed"] != infos[1]["random_seed"]
    assert "sglang:generation_tokens_total" in one.get("/metrics")[1]


@pytest.mark.long
def test_a_seed_repeats_and_no_key_means_none_is_asked_for(restore):
    one, two = restore("--random-seed", "7"), restore("--random-seed", "7")
    assert sampled(one.ready().client()) == sampled(two.ready().client())
    status, info = one.get("/server_info")
    assert (status, info["random_seed"], info["api_key"]) == (200, 7, None)


def test_a_new_pod_needs_no_weights_and_imports_neither_sglang_nor_torch(
    capture, cold, program, tmp_path
):
    """The flags that belong to one launch may come from a file, and do not cause a miss."""
    (config := tmp_path / "server.yaml").write_text("api-key: yaml\nenable-metrics: true\n")
    flags = [MODEL, *capture.flags[2:-2], "--config", config, "--revision", "main"]
    flags += ["--snapshot-mode", "require"]

    with second_pod(program, flags, capture, tmp_path) as server:
        assert greedy(server.client("yaml")) == cold.tokens
        mapped = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "msgspec" in mapped
    assert "libtorch" not in mapped  # which importing SGLang would load


def test_a_miss_names_what_changed(capture, monkeypatch):
    required = [*capture.flags, "--snapshot-mode=require"]
    other_flag = servers.run([*required, "--context-length", "512"], capture.env)
    assert other_flag.returncode == 1 and "--context-length" in other_flag.stderr

    monkeypatch.setattr(capture.hub, "commit", "f" * 40)
    new_commit = servers.run(required, capture.env)
    assert new_commit.returncode == 1 and f"revision of {MODEL}" in new_commit.stderr


def test_sigterm_lets_a_request_finish(restore, cold):
    server = restore().ready()
    family = server.family()
    stream = server.client().completions.create(
        model=MODEL, prompt="1, 2,", max_tokens=400, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    server.process.send_signal(signal.SIGTERM)
    assert [chunk.choices[0].finish_reason for chunk in stream][-1] == "length"
    assert server.process.wait(PATIENCE) == cold.status
    assert "Draining requests" in server.log
    assert gone(family) and not server.listens()


@pytest.mark.long
def test_ctrl_c_shuts_the_server_down(restore):
    server = restore().ready()
    family = server.family()
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(PATIENCE) == -signal.SIGINT
    assert "Application shutdown complete" in server.log
    assert gone(family)


def test_when_the_scheduler_dies_the_launcher_ends_as_sglang_does(restore):
    server = restore().ready()
    (scheduler,) = (pid for pid, name in server.family().items() if "sglang::scheduler" in name)
    os.kill(scheduler, signal.SIGKILL)
    assert server.process.wait(PATIENCE) == -signal.SIGKILL
    assert "SIGQUIT received" in server.log


def test_tls_belongs_to_the_launch_and_a_killed_launcher_leaves_nothing(restore, tmp_path):
    certificate = make_certificate(tmp_path)
    server = restore("--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem").ready()
    assert server.models_over_tls(certificate) == [MODEL]

    family = server.family()
    server.process.kill()
    eventually(lambda: gone(family))


def test_a_port_in_use_is_found_before_anything_starts(capture):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = servers.run([*capture.flags, "--port", str(port)], capture.env)
    assert done.returncode == 3
    assert f"127.0.0.1:{port}: Address already in use" in done.stderr


@pytest.mark.long
def test_a_wrong_flag_gets_sglangs_own_error(capture):
    done = servers.run([*capture.flags, "--snapshot-mode=create", "--dtype=float3"], capture.env)
    assert done.returncode == 2
    assert "sglang serve: error: argument --dtype: invalid choice: 'float3'" in done.stderr


def test_suspend_and_resume(cold, restore):
    check_suspend_and_resume(restore("--api-key=key"), cold.tokens, "key")


def test_weights_that_were_updated_while_it_served_survive_a_sleep(cold, restore, tmp_path):
    server = restore("--admin-api-key=root").ready()
    update = {"model_path": str(write_model(tmp_path, seed=1))}
    assert server.post("/update_weights_from_disk", update, "root")["success"]
    tokens = greedy(server.client())
    assert tokens != cold.tokens

    tell("suspend", server.process.pid)
    tell("resume", server.process.pid)

    assert greedy(server.client(), cache_salt="after") == tokens
    assert "without a canary" not in server.log

"""Loading, unloading and replacing models, reading their logs, and running without privileges."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ray_ckpt.pool.placement import GPU_RESERVE
from tests.support.gateway import CLI, Gateway, error_of, on_gpu, small, text_of
from tests.support.ports import free_port
from tests.support.servers import gone
from tests.support.waiting import eventually

MIB = 1 << 20
CRASHES = {"command": ["sh", "-c", "echo no such flag; exit 3"], "port": 8080}


@pytest.mark.long
def test_the_commands_that_steer_a_model(simulated, folder):
    simulated.equip(capacity=GPU_RESERVE + 200 * MIB)
    models = {"org/a": on_gpu("a", 16, preload=True), "pinned": small("pinned", gpus=0, pin=True)}
    with Gateway(folder, {"models": models}) as gateway:

        def run(*words):
            return gateway.cli(*words, "--url", gateway.url)

        eventually(lambda: gateway.states()["org/a"] == "awake")
        assert run("unload", "org/a").stdout == "org/a is unloaded.\n"
        assert (gateway.states()["org/a"], gateway.status()["org/a"]["gpu_bytes"]) == ("asleep", 0)
        assert run("load", "org/a").stdout.startswith("org/a is awake after")
        assert gateway.status()["org/a"]["origin"] == "captured"
        assert "no snapshot yet" in gateway.status()["org/a"]["reason"]
        (node,) = gateway.http.get("/status?timeline=600").json()["nodes"]
        assert node["gpus"][0]["capacity_bytes"] == GPU_RESERVE + 200 * MIB
        waited_in = [it["state"] for it in node["timeline"]["org/a"] if it["has_waiting"]]
        assert waited_in.count("waking") == 2 and node["no_snapshots"] is None

        command = [*CLI, "logs", "org/a", "--follow", "--url", gateway.url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as following:
            assert "Starting python" in following.stdout.readline()
            assert run("restart", "org/a").returncode == 0
            assert next(line for line in following.stdout if "was restored" in line)
            following.send_signal(signal.SIGINT)
        assert following.returncode == 0 and gateway.status()["org/a"]["origin"] == "restored"

        message = {"role": "user", "content": "\x1b]0;a title\x07\x1b[2Jplain"}
        gateway.http.post("/v1/chat/completions", json={"model": "pinned", "messages": [message]})
        shown = eventually(lambda: "plain" in (it := run("logs", "pinned").stdout) and it)
        assert "\x1b" not in shown and "org/a" not in shown

        assert "Take out its `pin`" in run("unload", "pinned").stderr
        assert (unknown := run("load", "absent")).returncode == 2 and "no model" in unknown.stderr
        assert error_of(gateway.http.get("/status?timeline=x")) == (400, "invalid_query")


@pytest.mark.long
@pytest.mark.parametrize("mode", ["auto", "off"])
def test_a_changed_model_takes_over_only_once_it_has_answered(folder, mode):
    """With the mode `off` there is no private network, and the two versions share a port."""
    port = free_port()

    def file(model):
        return {"models": {"a": {**model, "port": port}}, "max_awake": 1, "mode": mode}

    with Gateway(folder, file(small("old", port, pin=True))) as gateway:
        assert gateway.text("a") == "old"
        gateway.write(file(CRASHES))
        for _ in range(2):
            failed = gateway.admin.post("/admin/reload")
            assert error_of(failed) == (409, "not_replaced") and "no such flag" in failed.text
        assert gateway.text("a") == "old"
        assert list(gateway.status()) == ["a"]
        assert "no such flag" in gateway.status()["a"]["not_replaced"]
        assert "still its previous version" in gateway.cli("status", gateway.url).stdout
        if mode == "auto":
            assert gateway.status()["a"]["wakes"] == 1

        answers = []
        with ThreadPoolExecutor() as threads:
            reloading = threads.submit(gateway.reload, file(small("new", port)))
            while not reloading.done():
                answers.append(gateway.text("a"))
        assert answers == sorted(answers, reverse=True) and gateway.text("a") == "new"
        assert gateway.status()["a"]["not_replaced"] is None
        eventually(lambda: len(gateway.servers()) == 1)

        # A restart takes the file's version, whatever becomes of it.
        gateway.reload(file(CRASHES))
        restart = gateway.cli("restart", "a", "--url", gateway.url)
        assert restart.returncode == 1 and "no such flag" in restart.stderr
        assert error_of(gateway.http.get("/models/a/health")) == (503, "unavailable")


def test_a_new_version_that_hangs_is_given_up_when_the_file_changes_again(folder):
    models = {"a": small("a")}
    with Gateway(folder, {"models": models}) as gateway:
        gateway.text("a")
        gateway.write({"models": {"a": {"command": "sleep 1000", "port": 1, "timeout": 900}}})
        gateway.process.send_signal(signal.SIGHUP)
        gateway.wait_for_log("Starting sleep")
        assert gateway.text("a") == "a" and gateway.status()["a (new)"]["target"] == "awake"
        gateway.reload({"models": models})
        assert list(gateway.status()) == ["a"] and gateway.status()["a"]["wakes"] == 1


def test_a_first_start_leaves_others_awake_if_its_size_is_given(simulated, folder):
    simulated.equip(capacity=GPU_RESERVE + 200 * MIB)
    models = {"a": on_gpu("a", 16), "sized": on_gpu("b", 16, gpu_memory="64MiB")}
    with Gateway(folder, {"models": models}) as gateway:
        assert gateway.text("a") and gateway.text("sized")
        assert gateway.states() == {"a": "awake", "sized": "awake"}
        assert gateway.status()["a"]["wakes"] == 1


def test_sigterm_to_every_process_drains(folder):
    with Gateway(folder, {"models": {"a": small("a")}}) as gateway, ThreadPoolExecutor() as threads:
        begun = gateway.state("a")["begun"]
        running = threads.submit(gateway.complete, "a", pause=2)
        eventually(lambda: gateway.state("a")["begun"] > begun)
        family = [psutil.Process(gateway.process.pid), *gateway.family()]
        for process in reversed(family):
            process.terminate()
        assert text_of(running.result()) == "a" and gateway.process.wait(60) == 0
        assert gone([it.pid for it in family]) and "Traceback" not in gateway.log


@pytest.mark.long
def test_models_swap_without_privileges(simulated, folder):
    simulated.equip(capacity=GPU_RESERVE + 120 * MIB)
    models = {name: on_gpu(name, 64, port=free_port()) for name in "ab"}
    # In this namespace the user is not root, has no capabilities, and cannot gain any with sudo.
    unprivileged = ["unshare", "--map-user=1000", "--map-group=1000", *CLI]
    with Gateway(folder, {"models": models}, command=unprivileged) as gateway:
        digests = [gateway.text(name) for name in "ab"]
        assert [gateway.text(name) for name in "abab"] == digests * 2
        assert gateway.states() == {"a": "standby", "b": "awake"}
        assert gateway.log.count("started cold") == 2
        assert gateway.status()["a"]["host_bytes"] > 64 * MIB

        note = gateway.http.get("/status").json()["nodes"][0]["no_snapshots"]
        assert "Run as root" in note and "each start is a cold one" in note
        assert note in gateway.cli("status", gateway.url).stdout
        checks = {it["check"]: it for it in json.loads(gateway.cli("doctor", "--json").stdout)}
        assert checks["privileges"]["state"] == "failed" and checks["gateway"]["detail"] in note

"""Reloading, failures, stopping, and the commands that take the file."""

import json
import re
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ray_ckpt.pool.placement import GPU_RESERVE
from tests.gpu.conftest import Meter
from tests.sglang.servers import UNHOOKABLE
from tests.support import cuda
from tests.support.gateway import Gateway, error_of, on_gpu, small, text_of
from tests.support.ports import free_port
from tests.support.servers import gone
from tests.support.waiting import eventually

MIB = 1 << 20
KEYS = {"RAY_CKPT_API_KEY": "k", "RAY_CKPT_ADMIN_KEY": "admin"}


def test_a_waiting_request_follows_its_alias_through_a_reload(folder):
    never_ready = {"command": "sleep 1000", "port": 1, "timeout": 900, "aliases": ["default"]}
    with (
        Gateway(folder, {"models": {"a": never_ready}}, KEYS) as gateway,
        ThreadPoolExecutor() as threads,
    ):
        waiting = threads.submit(gateway.complete, "default")
        gateway.wait_for_log("Starting sleep")

        assert error_of(gateway.http.post("/admin/reload")) == (403, "admin_key_required")
        assert gateway.admin.get("/admin/reload").status_code == 405
        gateway.write("models:\n  a: {pinn: true}")
        refused = gateway.admin.post("/admin/reload")
        assert error_of(refused) == (400, "invalid_models_file")
        assert "line 2, models.a.pinn" in refused.text

        gateway.write({"models": {"a": small("a"), "b": small("b", aliases=["default"])}})
        assert gateway.admin.post("/admin/reload").json()["models"] == ["a", "b"]
        assert text_of(waiting.result()) == "b"


@pytest.mark.long
def test_a_reload_disturbs_only_what_changed(folder):
    models = {"kept": small("kept", pin=True), "changed": small("old"), "dropped": small("dropped")}
    with Gateway(folder, {"models": models}) as gateway, ThreadPoolExecutor() as threads:
        eventually(lambda: gateway.states()["kept"] == "awake")
        slow = [threads.submit(gateway.complete, it, pause=2) for it in ("changed", "dropped")]
        eventually(
            lambda: all(row["requests"] or row["pinned"] for row in gateway.status().values())
        )

        assert "line 2, models.kept.pinn: there is no such key" in gateway.reload(
            "models:\n  kept: {pinn: true}"
        )
        assert gateway.states().keys() == models.keys()

        models = {"kept": small("kept", aliases=["also"]), "changed": small("new")}
        assert "Reloaded" in gateway.reload({"models": models})
        assert gateway.complete("dropped").status_code == 404
        assert gateway.state("changed")["name"] == "new"
        assert [it.result().json()["choices"][0]["text"] for it in slow] == ["old", "dropped"]
        assert gateway.state("also")["name"] == "kept"
        assert gateway.status()["kept"]["wakes"] == 1
        eventually(lambda: len(gateway.servers()) == 2)

        # A signal lets requests finish.
        last = threads.submit(gateway.complete, "kept", pause=1)
        eventually(lambda: gateway.status()["kept"]["running"] or last.done())
        family = [it.pid for it in gateway.family()]
        gateway.process.terminate()
        assert last.result().is_success and gateway.process.wait(60) == 0
        assert gone(family) and "Traceback" not in gateway.log


@pytest.mark.long
def test_a_model_that_cannot_start_fails_alone_and_is_tried_again(folder):
    (broken := folder / "bad.broken").touch()
    models = {
        "good": small("good"),
        "bad": small("bad", env={"DATABASE_URL": "db://hunter2"}),
        "absent": {"command": "no-such-program", "port": 1},
        "elsewhere": {"vllm": "model", "python": "/no/python"},
        "uninstalled": {"sglang": "--model-path m"},
        "strict": small("strict", mode="require"),
        "exposed": small("exposed", free_port(), mode="off"),
    }
    reasons = {
        "bad": "the weights are damaged, says db://hunter2",
        "absent": "not on PATH",
        "elsewhere": "Cannot run /no/python",
        "uninstalled": f"SGLang is not installed for {sys.executable}",
        "strict": 'the mode is "require"',
        "exposed": "open to those who lack the gateway's keys",
    }
    with Gateway(folder, {"models": models}, KEYS) as gateway:
        assert gateway.complete("good").is_success
        for name, reason in reasons.items():
            failed = gateway.admin.post("/v1/completions", json={"model": name})
            assert failed.status_code == 503 and reason in failed.json()["error"]["message"]
            assert int(failed.headers["Retry-After"]) > 0
            assert reason in gateway.status()[name]["problem"]
            assert reason in gateway.log

        # A server's output is for the log and the administrator.
        refused = gateway.complete("bad")
        assert refused.status_code == 503 and "log says why" in refused.text
        for path in ("/models/bad/health", "/status", "/metrics", "/v1/models"):
            assert "hunter2" not in refused.text + gateway.http.get(path).text
        assert "hunter2" in gateway.cli("status", gateway.url).stdout
        broken.unlink()
        eventually(lambda: gateway.complete("bad").is_success)

        # A start that never ends is given up when its entry is mended.
        hanging = {"command": "sleep 1000", "port": 1, "timeout": 900}
        gateway.reload({"models": {**models, "absent": hanging}})
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(gateway.complete, "absent")
            gateway.wait_for_log("Starting sleep")
            gateway.reload({"models": {**models, "absent": small("absent")}})
            assert waiting.result().is_success
        assert gateway.complete("good").is_success and gateway.status()["good"]["wakes"] == 1


def test_a_server_that_cannot_be_captured_serves_cold_and_one_that_hangs_is_given_up(folder):
    shutil.copytree(UNHOOKABLE, hanging := folder / "hanging")
    (hanging / "sglang/srt/plugins.py").write_text("import time\ntime.sleep(600)")
    models = {
        "old": {"sglang": "--model-path . --nnodes 2", "env": {"PYTHONPATH": str(UNHOOKABLE)}},
        "hung": {"sglang": "--model-path .", "env": {"PYTHONPATH": str(hanging)}, "timeout": 1},
    }
    with Gateway(folder, {"models": models}, KEYS) as gateway:
        assert gateway.admin.get("/models/old/a%20b").json()["path"] == "/a%20b"
        assert "--nnodes spreads the server" in gateway.status()["old"]["problem"]
        assert "not ready in 1 s" in gateway.admin.post("/admin/load/hung").text


@pytest.mark.long
def test_build_explain_and_prefetch_take_the_file(folder):
    gateway = Gateway(folder, {"models": {"a": small("a", mode="require")}})
    missing = gateway.cli("explain", "models.yaml")
    assert missing.returncode == 3 and "no snapshot yet" in missing.stdout
    assert gateway.cli("prefetch", "models.yaml").returncode == 3
    (built,) = json.loads(gateway.cli("build", "models.yaml", "--json").stdout)
    assert (built["deployment"], built["outcome"]) == ("a", "built")
    assert gateway.cli("explain", "models.yaml").returncode == 0
    (fetched,) = json.loads(gateway.cli("prefetch", "models.yaml", "--json").stdout)
    assert (fetched["key"], fetched["problem"]) == (built["key"], None)
    with gateway:
        assert gateway.complete("a").is_success


def test_gpu_memory_decides_who_is_awake(simulated, folder):
    simulated.equip(capacity=GPU_RESERVE + 120 * MIB)
    meter = Meter()
    models = {"a": on_gpu("a", 64), "b": on_gpu("b", 64), "tiny": on_gpu("tiny", 4)}
    with Gateway(folder, {"models": models}, KEYS) as gateway:

        def digest(name):
            return gateway.complete(name).raise_for_status().json()["choices"][0]["text"]

        digests = {name: digest(name) for name in ("tiny", "a", "b")}
        assert gateway.states() == {"a": "asleep", "b": "awake", "tiny": "asleep"}
        for name in ("a", "b", "a", "tiny"):
            assert digest(name) == digests[name]
        assert gateway.states() == {"a": "awake", "b": "standby", "tiny": "awake"}
        status = gateway.status()
        size = 64 * MIB + cuda.CONTEXT_SIZE + cuda.STACK_SIZE
        assert (status["a"]["gpu_bytes"], status["b"]["gpu_bytes"]) == (size, cuda.CONTEXT_SIZE)

        gateway.reload({"models": models, "idle_seconds": 0})
        eventually(lambda: set(gateway.states().values()) == {"asleep"})
        meter.wait_until_idle()

        with simulated.occupied(meter.free - 40 * MIB):
            refused = gateway.admin.post("/v1/completions", json={"model": "a"})
            needed = re.search(r"needs (\S+) MiB of GPU memory", refused.text)
            assert refused.status_code == 503 and needed[1] == f"{size / MIB:.1f}"
        gateway.reload({"models": models})
        eventually(lambda: gateway.complete("a").is_success)
        assert digest("a") == digests["a"] and gateway.status()["a"]["origin"] == "captured"

        family = [it.pid for it in gateway.family()]
        gateway.process.send_signal(signal.SIGKILL)
        eventually(lambda: gone(family))
        meter.wait_until_idle()

"""What a server has come to hold while it ran: new weights, and state that it saves at its end."""

import shlex

import httpx
import pytest

from ray_ckpt.pool.placement import GPU_RESERVE
from tests.support.gateway import Gateway, bearer, error_of, on_gpu, small
from tests.support.proxy_behaviours import open_websocket
from tests.support.waiting import eventually

LOST = (503, "changes_lost")


def update(gateway, model, timeout=60, **body):
    path = f"/models/{model}/update_weights_from_disk"
    return gateway.admin.post(path, json=body, timeout=timeout)


def test_changed_weights_outlast_a_swap_and_are_never_replaced_by_the_old_ones(gateway):
    def restart():
        assert "POST /admin/restart/a" in gateway.complete("a").text
        assert gateway.status()["a"]["needs_restart"]
        gateway.admin.post("/admin/restart/a").raise_for_status()
        assert gateway.text("a") == "a"

    assert update(gateway, "a").status_code == 400
    assert gateway.text("b") == "b" and gateway.states()["a"] == "stopped"

    update(gateway, "a", model_path="new").raise_for_status()
    assert gateway.text("b") == "b" and gateway.states()["a"] == "asleep"
    assert gateway.text("a") == gateway.text("org/first") == "new"
    assert gateway.status()["a"]["changed"]

    gateway.http.post("/models/a/crash")
    assert error_of(gateway.complete("a")) == error_of(gateway.complete("org/first")) == LOST
    restart()

    # The server may go on with a change whose caller has left.
    with pytest.raises(httpx.ReadTimeout):
        update(gateway, "a", timeout=1, model_path="newer", pause=1000)
    original = gateway.file.read_text()
    gateway.reload(original)
    assert gateway.text("a") == "newer"
    gateway.reload(original.replace("OWN", "OTHER"))
    assert error_of(gateway.complete("a")) == LOST
    gateway.reload(original)
    assert error_of(gateway.complete("a")) == LOST
    restart()

    # The messages of an administrator's WebSocket may change the server too.
    assert not gateway.status()["a"]["changed"]
    with open_websocket(f"{gateway.url}/models/a/control", bearer(gateway.admin_key)):
        eventually(lambda: gateway.status()["a"]["changed"])

    update(gateway, "a", model_path="newest").raise_for_status()
    gateway.admin.post("/admin/restart/a").raise_for_status()
    assert gateway.text("a") == "a"


@pytest.mark.long
def test_a_command_saves_its_state_whenever_it_is_stopped(folder, tmp_path):
    saved = tmp_path / "saved"
    saver = small("a", env={"SAVE_TO": str(saved)})
    saver["command"] = ["sh", "-c", f"{shlex.join(saver['command'])}; true"]
    models = {"a": saver, "stubborn": small("stubborn", env={"STUBBORN": "1"}, stop_timeout=0.2)}

    def saves():
        return len(saved.read_text().split())

    with Gateway(folder, {"models": models, "max_awake": 1}) as gateway:
        assert [gateway.text(name) for name in ("a", "stubborn", "a")] == ["a", "stubborn", "a"]
        assert saves() == 1 and "did not end within 0.2 s of SIGTERM" in gateway.log

        gateway.reload({"models": models, "idle_seconds": 0})
        eventually(lambda: gateway.states()["a"] == "stopped")
        assert saves() == 2

        gateway.reload({"models": models})
        gateway.text("a")
        gateway.reload({"models": {"a": {**saver, "stop_timeout": 60}}})
        gateway.text("a")
        eventually(lambda: saves() == 3)

        gateway.process.terminate()
        assert gateway.process.wait(60) == 0 and saves() == 4


@pytest.mark.long
def test_a_sleeper_keeps_changed_gpu_memory_and_wakes_to_save_it(simulated, folder, tmp_path):
    simulated.equip(capacity=GPU_RESERVE + (100 << 20))
    models = {name: on_gpu(name, 64, env={"SAVE_TO": str(tmp_path / name)}) for name in "ab"}
    with Gateway(folder, {"models": models}) as gateway:
        old = gateway.text("a")
        update(gateway, "a", model_path="new").raise_for_status()
        new = gateway.text("a")
        other = gateway.text("b")
        assert gateway.states()["a"] == "asleep"
        assert gateway.text("a") == new != old

        gateway.text("b")
        assert gateway.states()["a"] in ("standby", "asleep")
        gateway.process.terminate()
        assert gateway.process.wait(120) == 0
        assert [(tmp_path / name).read_text().strip() for name in "ab"] == [new, other]

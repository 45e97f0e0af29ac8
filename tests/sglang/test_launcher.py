"""The launcher's own flags, and the launches that it leaves to SGLang."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from ray_ckpt.errors import ConfigError
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.workloads.server import listen
from ray_ckpt.workloads.server.spec import ServerSpec
from sglang_ext import plugin
from tests.sglang import servers
from tests.sglang.servers import UNHOOKABLE
from tests.support.servers import node

MODEL = ["--model-path", "/models/any"]


@pytest.fixture
def env(installed, tmp_path):
    path = os.pathsep.join(filter(None, [str(UNHOOKABLE), os.environ.get("PYTHONPATH")]))
    return node(tmp_path, PYTHONPATH=path, HF_TOKEN="hf_mine")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "Starting cold. Snapshots do not work with SGLang 9.9.9"),
        (["--nnodes", "2"], "Starting cold. --nnodes spreads the server over several nodes"),
        (["--snapshot-mode=off"], ""),
    ],
)
def test_it_becomes_sglangs_own_launcher(env, launch, flags, said):
    server = launch([*MODEL, *flags], env).ready()
    _, about = server.get("/")
    assert said in server.log and (said or "sglang-fast-launch" not in server.log)
    assert about["pid"] == server.process.pid and len(server.family()) == 1
    theirs = [flag for flag in flags if not flag.startswith("--snapshot")]
    assert about["argv"] == ["sglang", "serve", *MODEL, *theirs, "--port", str(server.port)]
    assert about["env"]["HF_TOKEN"] == "hf_mine" and plugin.SWITCH not in about["env"]
    server.process.terminate()
    assert server.process.wait(60) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (["--snapshot-mode=require"], 1, "there is no snapshot yet"),
        (["--snapshot-mode=require", "--nnodes=2"], 1, "--nnodes spreads"),
        (["--snapshot-mode=create"], 1, "do not work with SGLang 9.9.9"),
        (["--snapshot-mode=create", "--port=http"], 2, "--port takes a whole number"),
        (["--nope"], 2, "sglang serve: error: unrecognized arguments: --nope"),
        (["--snapshot-mode=fast"], 2, "auto, restore, require, off, create"),
        (["--snapshot-warmup=absent.jsonl"], 2, "absent.jsonl: No such file"),
        (["--port=70000"], 3, "from 0 to 65535"),
    ],
)
def test_failures_have_a_status_and_a_reason(env, flags, status, said):
    done = servers.run([*MODEL, *flags], env)
    assert (done.returncode, said in done.stderr) == (status, True), done.stderr
    assert "Traceback" not in done.stderr


def test_help_lists_both_sets_of_flags(env):
    done = servers.run(["--help"], env)
    assert done.returncode == 0
    assert "--snapshot-store" in done.stdout and "--nnodes" in done.stdout


@pytest.mark.parametrize("failure", ["os._exit(7)", "os.kill(os.getpid(), 9)"])
def test_the_plain_server_gets_its_turn_after_a_failure_under_our_steps(
    env, launch, tmp_path, failure
):
    failing = tmp_path / "site/sglang"
    shutil.copytree(UNHOOKABLE / "sglang", failing)
    (failing / "srt/plugins.py").write_text(
        f"import os\ndef load_plugins():\n    if {plugin.SWITCH!r} in os.environ: {failure}\n"
    )
    env["PYTHONPATH"] = f"{failing.parent}:{env['PYTHONPATH']}"

    server = launch(MODEL, env).ready()
    assert "Starting cold. SGLang exited with status" in server.log
    assert server.get("/")[1]["pid"] == server.process.pid

    build = servers.run([*MODEL, "--snapshot-mode=create"], env)
    assert build.returncode in (7, -9) and "Starting cold" not in build.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_the_start_ends_everything(env, launch, tmp_path, number):
    slow = tmp_path / "site/sglang"
    shutil.copytree(UNHOOKABLE / "sglang", slow)
    (slow / "srt/plugins.py").write_text(
        "import os, time\n"
        "def load_plugins():\n"
        f"    if {plugin.SWITCH!r} in os.environ:\n"
        "        print('importing', flush=True)\n"
        "        time.sleep(600)\n"
    )
    server = launch(MODEL, {**env, "PYTHONPATH": f"{slow.parent}:{env['PYTHONPATH']}"})
    server.wait_for(lambda: "importing" in server.log)
    assert not server.listens()
    family = server.family()
    server.process.send_signal(number)
    assert server.process.wait(60) == -number
    assert not any(os.path.exists(f"/proc/{pid}") for pid in family)
    assert "Traceback" not in server.log


def test_without_sglang_it_names_the_install_command():
    command = [sys.executable, "-P", "-m", "sglang_ext.launcher", *MODEL]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install 'ray-ckpt[sglang]'" in done.stderr


def test_under_sglangs_own_launcher_the_plugin_does_nothing(installed):
    code = (
        "import sys, importlib.metadata as m\n"
        "(entry,) = m.entry_points(group='sglang.srt.plugins', name='ray_ckpt')\n"
        "before = set(sys.modules)\n"
        "entry.load()()\n"
        "print(*sorted(set(sys.modules) - before))"
    )
    imported = subprocess.check_output([servers.BIN / "python", "-c", code], text=True)
    assert imported.split() == ["sglang_ext", "sglang_ext.plugin"]


def parse(words):
    return ServerSpec.parse("sglang", words, FrontEnd.LAUNCHER)


def test_our_flags_may_stand_anywhere():
    spec = parse(["m", "--snapshot-store", "s3://b/p", "--tp=2", "--snapshot-multi-gpu"])
    assert spec.words == ["m", "--tp=2"]
    assert (spec.options.store, spec.options.effective_mode) == ("s3://b/p", "auto")
    assert spec.multi_gpu and not spec.options.publishing


def test_several_things_can_be_ignored():
    spec = parse(["--snapshot-ignore", "DB_PASSWORD", "m", "--snapshot-ignore=*.pem"])
    assert (spec.words, spec.options.ignore) == (["m"], ("*.pem", "DB_PASSWORD"))


def test_the_mode_comes_from_the_environment_unless_given(monkeypatch):
    monkeypatch.setenv("RAY_CKPT_MODE", "require")
    assert parse([]).options.effective_mode == "require"
    assert parse(["--snapshot-mode=off"]).options.effective_mode == "off"


@pytest.mark.parametrize(
    "argv",
    [
        ["--snapshot-store"],
        ["--snapshot-store", "--port=1"],
        ["--snapshot-store="],
        ["--snapshot-stor=x"],
        ["--snapshot_mode=off"],
        ["--snapshot-multi-gpu=no"],
    ],
)
def test_a_slip_in_our_flags_is_named(argv):
    with pytest.raises(ConfigError, match=argv[0].partition("=")[0]):
        parse(argv)


def test_a_bound_port_refuses_connections_until_the_server_listens():
    sockets = listen.bind("localhost", port := listen.free_port())
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    for sock in sockets:
        sock.close()


def test_a_port_is_taken_from_the_moment_it_is_bound():
    (sock,) = listen.bind(listen.LOOPBACK, port := listen.free_port())
    with sock, pytest.raises(listen.CannotBind, match="in use"):
        listen.bind(listen.LOOPBACK, port)


def test_a_restart_gets_the_port_while_old_connections_linger():
    port = listen.free_port()
    for _ in range(2):
        (sock,) = listen.bind(listen.LOOPBACK, port)
        with sock, listen.adopt(sock.fileno()) as server:
            server.listen()
            with socket.create_connection((listen.LOOPBACK, port)) as client:
                server.accept()[0].close()
                assert client.recv(1) == b""

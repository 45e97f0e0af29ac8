"""One replica in a process of its own: python -m tests.fleet.replica CLASS KWARGS [HOST_NAME]"""

import json
import socket
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def launch(name, env, wrapper=(), host=None, **kwargs):
    if host:
        wrapper = ["unshare", "--uts", *wrapper]
    command = [sys.executable, "-m", __name__, name, json.dumps(kwargs), host or ""]
    return subprocess.Popen([*wrapper, *command], cwd=PROJECT, env=env, stdout=subprocess.PIPE)


def outcome(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return json.loads(output)


if __name__ == "__main__":
    from ray_ckpt import Engine

    name, kwargs, host = sys.argv[1:]
    if host:
        socket.sethostname(host)
    kwargs = json.loads(kwargs)
    version = "1" if "gate" in kwargs else None  # the gate is a server, whose data must be pinned
    with Engine.start(f"tests.fleet.models:{name}", kwargs=kwargs, version=version) as engine:
        facts = {field: getattr(engine.info, field) for field in ("origin", "tier", "reason")}
        print(json.dumps(facts | engine.call("report")))

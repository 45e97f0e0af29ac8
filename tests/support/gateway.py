"""Runs `ray-ckpt serve` as a user does, for tests and benchmarks."""

import hashlib
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openai
import psutil
import yaml

from tests.support.ray_cluster import PROJECT
from tests.support.waiting import eventually

CLI = [sys.executable, "-P", "-m", "ray_ckpt.cli"]
SMALL_SERVER = Path(__file__).with_name("small_server.py")
PATIENCE = 900


def small(name, port=8080, **more):
    """A model of the file. Each has a private network, so all can have one port."""
    command = [sys.executable, "-P", str(SMALL_SERVER), name, str(port)]
    routes = [
        "/state**",
        "POST /crash",
        "GET /events",
        "WEBSOCKET /state**",
        "WEBSOCKET /v1/realtime",
    ]
    return {"command": command, "port": port, "client_routes": routes, **more}


def on_gpu(name, mib, env=None, **more):
    env = {"GPU_MIB": str(mib), "PYTHONPATH": str(PROJECT), **(env or {})}
    return small(name, env=env, **more)


def text_of(answer):
    return answer.raise_for_status().json()["choices"][0]["text"]


def error_of(answer):
    return answer.status_code, answer.json().get("error", {}).get("code")


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def key_entry(key, **more):
    """An entry of `keys` in the models file."""
    return {"sha256": hashlib.sha256(key.encode()).hexdigest(), **more}


class Gateway:
    def __init__(self, folder, config, env=None, flags=(), command=CLI, verify=True):
        """`command` runs ray-ckpt, and `verify` is what httpx is to trust for TLS."""
        self._command, self._verify = command, verify
        self.file, self._log = Path(folder, "models.yaml"), Path(folder, "gateway.log")
        self.env = {**os.environ, **(env or {})}
        self.key = self.env.get("RAY_CKPT_API_KEY")
        self.admin_key = self.env.get("RAY_CKPT_ADMIN_KEY")
        self._flags = flags
        self.write(config)

    def write(self, config):
        self.file.write_text(config if isinstance(config, str) else yaml.dump(config))

    def __enter__(self):
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*self._command, "serve", self.file, "--port=0", *self._flags],
                cwd=self.file.parent,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.url = self.wait_for_log(r"Serving .* on (\S+)")[1].replace("0.0.0.0", "127.0.0.1")
        self.http = self.client(self.key)
        self.admin = self.client(self.admin_key or self.key)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=PATIENCE
        )
        self.http.get("/health").raise_for_status()
        return self

    def __exit__(self, failed, *_):
        self.http.close()
        self.admin.close()
        self.openai.close()
        self.process.kill()
        self.process.wait()
        if failed:
            print(self.log[-20000:], file=sys.stderr)

    def client(self, key):
        return httpx.Client(
            base_url=self.url, headers=bearer(key), timeout=PATIENCE, verify=self._verify
        )

    def connect(self, head=b""):
        """A socket on which `head` has been sent."""
        sock = socket.create_connection(("127.0.0.1", urlsplit(self.url).port), 60)
        sock.sendall(head)
        return sock

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, pattern, start=0):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log[start:])

        return eventually(found)

    def reload(self, config):
        """Returns the gateway's verdict."""
        start = len(self.log)
        self.write(config)
        self.process.send_signal(signal.SIGHUP)
        return self.wait_for_log(r"(Reloaded|Not reloaded).*\n", start)[0]

    def cli(self, *words):
        return subprocess.run(
            [*self._command, *map(str, words)],
            cwd=self.file.parent,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def complete(self, model, **more):
        return self.http.post("/v1/completions", json={"model": model, **more})

    def text(self, model):
        return text_of(self.complete(model))

    def names(self):
        return [model.id for model in self.openai.models.list()]

    def state(self, model):
        """What the small server says of itself."""
        return self.http.get(f"/models/{model}/state").raise_for_status().json()

    def status(self):
        return {row["name"]: row for row in self.admin.get("/status").json()["models"]}

    def states(self):
        return {name: row["state"] for name, row in self.status().items()}

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def servers(self):
        """The processes of the small servers."""
        found = []
        for process in self.family():
            with suppress(psutil.Error):
                if process.cmdline()[2:3] == [str(SMALL_SERVER)]:
                    found.append(process)
        return found

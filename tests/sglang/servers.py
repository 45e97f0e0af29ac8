"""Runs the installed sglang-fast-launch, as a user does."""

import http.client
import json
import os
import socket
import subprocess
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import openai

from tests.support.ports import free_port

PROJECT = Path(__file__).parent.parent.parent
BIN = PROJECT / ".tools/sglang/bin"
UNHOOKABLE = Path(__file__).parent / "unhookable"
WARMUP = PROJECT / "examples/sglang_warmup.jsonl"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_CPU = [
    *("--device", "cpu", "--attention-backend", "torch_native", "--grammar-backend", "none"),
    *("--dtype", "float32", "--max-total-tokens", "2048", "--sleep-on-idle"),
]
PATIENCE = 600  # a cold start on two busy cores


def node(folder, **more):
    """The environment of a node whose store and cache are under `folder`."""
    places = {"RAY_CKPT_STORE": f"{folder}/store", "RAY_CKPT_CACHE_DIR": f"{folder}/cache"}
    return {**os.environ, "OMP_NUM_THREADS": "1", **places, **more}


def run(flags, env, **options):
    command = [BIN / "sglang-fast-launch", *flags]
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=PATIENCE, **options
    )


def greedy(client):
    answer = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Name three planets."}],
        temperature=0,
        max_tokens=8,
        logprobs=True,
    )
    return [(item.token, item.logprob) for item in answer.choices[0].logprobs.content]


class Launched:
    def __init__(self, flags, env, folder, wrapper=()):
        self.port = free_port()
        self._log = Path(folder, f"server-{self.port}.log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*wrapper, BIN / "sglang-fast-launch", *flags, "--port", str(self.port)],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def listens(self):
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", self.port)) == 0

    def wait_for(self, probe):
        deadline = time.monotonic() + PATIENCE
        while not probe():
            assert self.process.poll() is None and time.monotonic() < deadline, self.log[-6000:]
            time.sleep(0.05)
        return self

    def ready(self):
        return self.wait_for(self.listens)

    def client(self, key="none"):
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE)

    def get(self, path, key=None):
        """The status, and the body as JSON if it is."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, PATIENCE)) as connection:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            body = response.read()
        return response.status, json.loads(body) if body.startswith(b"{") else body.decode()

    def post(self, path, body):
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=PATIENCE) as response:
            return json.load(response)

    def family(self):
        """The names of the launcher's descendants, by process id."""
        found, waiting = {}, [self.process.pid]
        for pid in waiting:
            for children in Path(f"/proc/{pid}/task").glob("*/children"):
                waiting += map(int, children.read_text().split())
            found[pid] = Path(f"/proc/{pid}/cmdline").read_text()
        return found

    def close(self):
        self.process.kill()
        self.process.wait()

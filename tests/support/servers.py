"""Runs an installed launcher, such as sglang-fast-launch, as a user does."""

import dataclasses
import http.client
import json
import mmap
import os
import signal
import socket
import ssl
import subprocess
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import openai

from tests.support.hub import Hub
from tests.support.ports import free_port

PROJECT = Path(__file__).parent.parent.parent
MODEL = "tests/tiny-chat"  # the tiny model's name, on the mock hub and in requests
PATIENCE = 600  # a cold start on two busy cores


@dataclasses.dataclass
class Observed:
    """What a server did, noted before it was stopped."""

    tokens: list
    info: dict
    log: str
    status: int


@dataclasses.dataclass
class Capture:
    folder: Path
    flags: list
    env: dict
    hub: Hub
    secrets: list
    first: Observed


def node(folder, **more):
    """The environment of a node whose store and cache are under `folder`."""
    places = {"RAY_CKPT_STORE": f"{folder}/store", "RAY_CKPT_CACHE_DIR": f"{folder}/cache"}
    return {**os.environ, "OMP_NUM_THREADS": "1", **places, **more}


def run(program, flags, env, **options):
    command = [program, *flags]
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=PATIENCE, **options
    )


def greedy(client, **extra):
    """A cached prefix changes the last bits. With a new `cache_salt`, none is used."""
    answer = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Name three planets."}],
        temperature=0,
        max_tokens=8,
        logprobs=True,
        extra_body=extra,
    )
    return [(item.token, item.logprob) for item in answer.choices[0].logprobs.content]


def sampled(client):
    answer = client.completions.create(
        model=MODEL, prompt="Random words:", temperature=1, max_tokens=12, n=2
    )
    return [choice.text for choice in answer.choices]


def gone(pids):
    return not any(Path(f"/proc/{pid}/exe").exists() for pid in pids)


def texts_in(folder, texts):
    """Those of `texts` that some file under `folder` holds."""
    found = set()
    for path in folder.rglob("*"):
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                found |= {text for text in texts if data.find(text.encode()) >= 0}
    return found


def make_certificate(folder):
    """Writes cert.pem and key.pem."""
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=x"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *names], cwd=folder, check=True, capture_output=True)
    return folder / "cert.pem"


class Launched:
    def __init__(self, program, flags, env, folder, wrapper=()):
        self.port = free_port()
        self._log = Path(folder, f"server-{self.port}.log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*wrapper, program, *flags, "--port", str(self.port)],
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

    def post(self, path, body, key=None):
        url, headers = f"http://127.0.0.1:{self.port}{path}", {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {key}"} if key else {}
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

    def observe(self, key, info_path):
        """Ask it a question, and stop it."""
        with closing(self):
            self.ready()
            tokens, (_, info) = greedy(self.client(key)), self.get(info_path, key)
            self.process.send_signal(signal.SIGTERM)
            status = self.process.wait(PATIENCE)
            return Observed(tokens, info, self.log, status)

    def models_over_tls(self, certificate, present=False):
        trust = ssl.create_default_context(cafile=certificate)
        if present:
            trust.load_cert_chain(certificate, certificate.with_name("key.pem"))
        with closing(http.client.HTTPSConnection("127.0.0.1", self.port, context=trust)) as https:
            https.request("GET", "/v1/models")
            return [model["id"] for model in json.load(https.getresponse())["data"]]

    def close(self):
        self.process.kill()
        self.process.wait()

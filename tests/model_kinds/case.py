"""One kind of model under one server. CONTRIBUTING.md explains the KINDS_ variables."""

import argparse
import base64
import fcntl
import io
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.servers.kinds import prompts
from benchmarks.servers.process import ON_GPU, Server
from benchmarks.servers.served_model import ServedModel
from benchmarks.shared import PROJECT
from tests.support.snapshots import SECRET


class Kind(NamedTuple):
    model: str  # a name in models.py
    sglang: str = ""  # further flags, in which MODELS stands for the folder of all models
    vllm: str = ""
    vllm_model: str = ""  # if vLLM needs another one


KINDS = {
    "dense": Kind("dense"),
    "experts": Kind("experts"),
    "fp8": Kind(
        "experts",
        sglang="--quantization fp8 --kv-cache-dtype fp8_e4m3",
        vllm="--quantization fp8 --kv-cache-dtype fp8",
    ),
    "linear": Kind("linear", sglang="--max-mamba-cache-size 64", vllm="--enable-prefix-caching"),
    "mla": Kind("mla"),
    "window": Kind("window", vllm_model="llama_window"),
    "vision": Kind("vision"),
    "lora": Kind(
        "dense",
        sglang="--enable-lora --lora-paths adapter=MODELS/adapter",
        vllm="--enable-lora --lora-modules adapter=MODELS/adapter",
    ),
    "draft": Kind(
        "dense",
        sglang="--speculative-algorithm STANDALONE --speculative-draft-model-path MODELS/dense "
        "--speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3",
        vllm="--speculative-config.method draft_model --speculative-config.model MODELS/dense "
        "--speculative-config.num_speculative_tokens 3",
    ),
}
SECONDS = float(os.environ.get("KINDS_SECONDS", 900))  # the time limit of one case
NAME = "model"

_GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
_REPORT_CACHED_TOKENS = {
    "sglang": "--enable-cache-report",
    "vllm": "--enable-prompt-tokens-details",
}
_ADAPTER_NAMES = {"sglang": f"{NAME}:adapter", "vllm": "adapter"}
_CACHE_TOKENS = 400_000  # SGLang's KV cache has room for this many, and about as many fill vLLM's
_VLLM_CACHE_BYTES = 1_600_000_000
# These only let several servers share the GPU, and start soon.
_SMALL = {
    "sglang": f"--max-total-tokens {_CACHE_TOKENS} --max-running-requests 8 "
    "--cuda-graph-max-bs-decode 8 --cuda-graph-max-bs-prefill 64",
    "vllm": f"--kv-cache-memory-bytes {_VLLM_CACHE_BYTES} --gpu-memory-utilization 0.05 "
    "--max-num-seqs 8 --max-model-len 2048",
}


def is_installed(server: str) -> bool:
    """The environments in .tools do not count, because they run only on a CPU."""
    return bool(_variable(server, "PYTHON") or _variable(server, "PYTHONPATH"))


class Case(ServedModel):
    """All cases of a server share its compile caches. Each has its own store and node cache."""

    shares_gpu = True

    def __init__(self, server: str, kind: str, work: Path, logs: Path) -> None:
        self.name = f"{server}-{kind}"
        self.deadline = time.monotonic() + SECONDS
        self._kind_name = kind
        self._logs = logs
        self._new_nodes_compile_caches = work / f"compile-caches-{self.name}"
        models = work / "models"
        words = ["--served-model-name", NAME, _REPORT_CACHED_TOKENS[server]]
        words += _SMALL[server].split() if ON_GPU else []
        for word in getattr(KINDS[kind], server).split():
            words.append(word.replace("MODELS", str(models)))
        model = (server == "vllm" and KINDS[kind].vllm_model) or KINDS[kind].model
        args = argparse.Namespace(
            work=work / self.name if os.environ.get("KINDS_OWN_CACHES") else work,
            store=Path(os.environ.get("KINDS_STORES") or work, f"store-{self.name}"),
            label=kind,
            shape=None,
            model=str(_generated(models, model)),
            default_kernels=True,
            server_words=words + shlex.split(_variable(server, "FLAGS")),
        )
        python = _variable(server, "PYTHON") or sys.executable
        super().__init__(server, args, python=python, pythonpath=_variable(server, "PYTHONPATH"))
        self.env["RAY_CKPT_KEY"] = SECRET
        self.env.pop("RAY_CKPT_RAM_CACHE_DIR", None)

    def log(self, name: str) -> Path:
        return self._logs / f"{self.name}-{name}.log"

    @contextmanager
    def running(self, name: str, command: list[str]) -> Iterator[Server]:
        self.args.step_limit = self.deadline - time.monotonic()
        with super().running(name, command) as server:
            yield server

    @contextmanager
    def on_a_new_node(self) -> Iterator[Server]:
        """Restore without the node cache, and with an empty folder over the compile caches."""
        shutil.rmtree(self.env["RAY_CKPT_CACHE_DIR"], ignore_errors=True)
        empty = self._new_nodes_compile_caches
        (empty / "home").mkdir(parents=True)
        hide = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        wrapper = ["unshare", "--mount", "sh", "-c", hide, "sh", empty, self.compile_caches]
        with self.running("restore", [*map(str, wrapper), *self.fast_command("require")]) as server:
            yield server

    def delete_files(self) -> None:
        node_cache = self.env["RAY_CKPT_CACHE_DIR"]
        for folder in (self.args.store, node_cache, self._new_nodes_compile_caches):
            shutil.rmtree(folder, ignore_errors=True)

    def texts(self, server: Server) -> list[list[str]]:
        """For each request, the texts that the server answers with.

        There is one text, except with vLLM's LoRA. Its kernel adds partial sums in the order in
        which they finish, so a server may break a near tie either way.
        """
        rounds = [self._answers(server) for _ in range(10 if self.name == "vllm-lora" else 1)]
        return [sorted(set(texts)) for texts in zip(*rounds, strict=True)]

    def _answers(self, server: Server) -> list[str]:
        """Greedy answers. The long prompt exceeds the sliding window, and stays in the cache."""
        self.kind.flush(server)
        names = [NAME, _ADAPTER_NAMES[self.kind.package]] if self._kind_name == "lora" else [NAME]
        texts = []
        for name in names:
            for (prompt,) in (prompts(1, 700 if ON_GPU else 200), prompts(1, 40, random.Random(1))):
                salt = {"cache_salt": os.urandom(16).hex()}
                body = {"model": name, "prompt": prompt, **_GREEDY, **salt}
                texts.append(server.call("/v1/completions", body)["choices"][0]["text"])
        if self._kind_name == "lora":
            assert texts[:2] != texts[2:], "the adapter changes nothing"
        if self._kind_name == "vision":
            texts.append(self.ask_about_image(server))
        assert all(texts) and texts[0] != texts[1], f"these answers prove nothing: {texts}"
        return texts

    def ask_about_image(self, server: Server) -> str:
        image = {"type": "image_url", "image_url": {"url": _image_url()}}
        content = [image, {"type": "text", "text": "What is this?"}]
        body = {"model": NAME, "messages": [{"role": "user", "content": content}], **_GREEDY}
        answer = server.call("/v1/chat/completions", body | {"cache_salt": os.urandom(16).hex()})
        return str(answer["choices"][0]["message"]["content"])

    def fill_cache(self, server: Server) -> None:
        """Write to the cache pools, since a sleep would leave out zeros anyway."""
        count, length = (_CACHE_TOKENS // 2000, 2000) if ON_GPU else (2, 100)
        self.kind.generate(server, prompts(count, length, random.Random(2)), 1)

    def pool_bytes(self) -> int:
        """The size of the cache pools by the server's own account, after a normal launch."""
        if self.kind.package == "vllm":
            return _VLLM_CACHE_BYTES
        log = self.log("normal").read_text(errors="replace")
        lines = "\n".join(line for line in log.splitlines() if "Cache is allocated" in line)
        return int(sum(map(float, re.findall(r"size: ([\d.]+) ?GB", lines))) * 2**30)


def _variable(server: str, name: str) -> str:
    return os.environ.get(f"KINDS_{server.upper()}_{name}", "")


def _generated(models: Path, name: str) -> Path:
    """The first case that needs a model writes it, and the others wait for that."""
    models.mkdir(parents=True, exist_ok=True)
    is_complete = models / f"{name}.done"
    with (models / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_complete.exists():
            command = [sys.executable, "-m", "tests.model_kinds.models", name, models / name]
            subprocess.run(command, cwd=PROJECT, check=True, timeout=SECONDS)
            is_complete.touch()
    return models / name


def _image_url() -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.frombytes("RGB", (112, 112), random.Random(0).randbytes(112 * 112 * 3)).save(file, "png")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

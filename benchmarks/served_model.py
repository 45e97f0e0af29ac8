"""A generated model under SGLang or vLLM, and what a normal launch of it gives."""

import json
import os
import sys
from contextlib import closing
from typing import Any

import server_setup
from measured_server import Server, wait_for_an_empty_gpu
from server_kinds import KINDS
from server_setup import TOKENS


class Model:
    def __init__(self, package: str, seed: int, args: Any, python: str = sys.executable) -> None:
        self.kind, self.args, self.python = KINDS[package], args, python
        self.folder = server_setup.folder(args, self.kind)
        self.weights = server_setup.generated_model(args, seed, python)
        self.flags = server_setup.flags(self.kind, self.weights) + getattr(args, "flags", [])
        self.env = server_setup.environment(self.kind, self.folder, python)
        os.makedirs(self.env["HOME"], exist_ok=True)

    def launch(self, name: str, *flags: str) -> Server:
        return self._start(name, *self.kind.normal[1:], *flags)

    def fast_launch(self, mode: str) -> Server:
        own = "--snapshot-store", server_setup.store(self.args), "--snapshot-mode", mode
        return self._start(mode, "-P", "-m", f"{self.kind.package}_ext.launcher", *own)

    def sample(self, server: Any) -> Any:
        self.kind.flush(server)
        return self.kind.sample(server, TOKENS)

    def normal(self) -> dict[str, Any]:
        """Call it after a capture, so that both had warm compile caches and compute the same."""
        saved = server_setup.normal_launch_file(self.folder, self.flags)
        if not saved.exists():
            wait_for_an_empty_gpu()
            with closing(self.launch("normal")) as server:
                result = {"first_token": server.first_token(*self.kind.first_request)}
                server.wait_until_healthy()
                result |= {"sample": self.sample(server), "exit": server.terminate()}
            saved.write_text(json.dumps(result))
        return dict(json.loads(saved.read_text()))

    def _start(self, name: str, *words: str) -> Server:
        command, log = [self.python, *words, *self.flags], self.folder / f"{name}.log"
        return Server(command, self.env, log, self.args.step_limit)

"""Starts an owner.py, and checks each answer that it gives."""

import json
import multiprocessing
import os
import queue
import re
import socket
import threading
from contextlib import suppress

from tests.faults import owner
from tests.faults.model import digest
from tests.faults.site import PATIENCE, Broken, alive


class Owner:
    def __init__(self, place, node, mode="auto", *, env=None, task=None, **options):
        self.messages, self._place = queue.Queue(), place
        self._weights = digest(place.data.read_bytes())
        if task is None and place.subject == "launch":
            task, options = owner.launch, {"server": place.site.server, "mode": mode, **options}
        elif task is None:
            model = "GpuModel" if place.subject == "gpu" else "Model"
            task, options = owner.engines, {"model": model, "mode": mode, **options}
        self._is_launch = task is owner.launch
        env = place.environment | {"RAY_CKPT_CACHE_DIR": str(node)} | (env or {})
        self._pipe, theirs = multiprocessing.Pipe()
        arguments = theirs, env, place.data.parent, task, options
        self.process = place.site.processes.Process(target=owner.main, args=arguments)
        with theirs:
            self.process.start()
        self.pid, self.output, self.outcomes, self.last = self.process.pid, [], [], None
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def follow(self, on_pause=None, on_failure=None):
        """Wait for the end, and return the last outcome: None if the owner died before one."""
        try:
            while (message := self._next()) is not None:
                if "paused" in message:
                    on_pause()
                elif "failed" in message:
                    on_failure()
                    self.go_on()
                elif "outcome" in message:
                    self.outcomes.append(self._checked(message["outcome"]))
                elif (last := message)["descriptors"]:
                    raise Broken(f"leaked descriptors: {last['descriptors']}")
                else:
                    self.last = last
            self.process.join()
            # A launcher ends as its server did.
            is_normal = self.process.exitcode in (0, -9) or self._is_launch
            if not is_normal or (self._is_launch and "Traceback" in self.said):
                raise Broken(f"crash of the owner: {self.said}")
        finally:
            self.process.kill()
            self.process.join()
            self._reader.join(5)
            self._pipe.close()
        return self.outcomes[-1] if self.outcomes else None

    @property
    def said(self):
        return "".join(self.output)[-2000:]

    def go_on(self):
        with suppress(OSError):
            os.write(self._pipe.fileno(), b"\n")

    def _checked(self, outcome):
        if outcome["origin"] in ("error", "prefetched", "not prefetched"):
            return outcome
        # If the data was replaced during the start, a cold one could have read either.
        weights = self._weights, digest(self._place.data.read_bytes())
        if outcome["weights"] not in weights or outcome["heap"] != outcome["token"]:
            raise Broken(f"wrong answer: {outcome}")
        return outcome

    def _next(self):
        try:
            return self.messages.get(timeout=PATIENCE)
        except queue.Empty:
            raise Broken(f"hang: {alive(self.pid)} {self.said}") from None

    def _read(self):
        with suppress(ConnectionResetError), open(os.dup(self._pipe.fileno()), "rb") as lines:
            for line in lines:
                if line.startswith(b'{"'):
                    self.messages.put(json.loads(line))
                elif line.strip():
                    self.output.append(line.decode(errors="replace"))
                    if self._is_launch and b"[origin=" in line:
                        self.messages.put({"outcome": self._ask_server()})
        self.messages.put(None)

    def _ask_server(self):
        """server.c answers with a number that it drew, and its data."""
        port = int(re.findall(r"listening on \S+:(\d+)", self.said)[-1])
        origin, reason = re.search(r"origin=(\w+)", self.output[-1])[1], self.output[-1]
        try:
            with socket.create_connection(("127.0.0.1", port), PATIENCE) as sock:
                born, data, _ = sock.makefile("rb").read().split()
        except (OSError, ValueError) as error:
            return {"origin": "error", "reason": f"EngineDied: {error}"}
        finally:
            self.process.terminate()
        answer = {"weights": digest(data), "heap": born, "token": born}
        return {"origin": origin, "reason": reason, **answer}

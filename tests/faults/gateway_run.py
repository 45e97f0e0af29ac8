"""Faults in a running `ray-ckpt serve`, whose two models take turns on the simulated GPU."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx

from ray_ckpt.gpu.devices import Devices
from tests.faults import targets
from tests.faults.site import PATIENCE, Broken
from tests.support.gateway import Gateway, on_gpu

HARMS = [
    *("kill awake engine", "kill sleeping engine", "kill waking engine", "kill loader"),
    *("kill launcher", "disconnect", "disconnect while queued", "bad reload", "fill gpu"),
]
_SESSION = 30  # faults, of which the last kills the gateway; then nothing of it may be left
_CONFIG = {"models": {name: on_gpu(name, 4) for name in "ab"}, "max_awake": 1, "time_slice": 0}


class GatewayRun:
    def __init__(self, site, seed):
        self._site, self._random = site, random.Random(seed)
        (folder := site.top / "gateway").mkdir()
        places = {"RAY_CKPT_STORE": f"{folder}/store", "RAY_CKPT_CACHE_DIR": f"{folder}/cache"}
        self._gateway = Gateway(folder, _CONFIG, site.environment | site.gpu_environment | places)
        self._digests = {}  # of each process that ever began cold: its model, and its GPU memory

    def faults(self, count):
        while count > 0:
            harms = [self._random.choice(HARMS) for _ in range(min(count, _SESSION) - 1)]
            for record in self._session([*harms, "kill gateway"]):
                count -= 1
                yield record

    def _session(self, harms):
        with self._gateway:
            for harm in harms:
                record = {"fault": f"{harm} (gateway)", "outcome": "served", "broken": None}
                try:
                    record["struck"] = self._inject(harm)
                except Broken as error:
                    record |= {"struck": True, "broken": f"{error} {self._gateway.log[-1500:]}"}
                yield record
                if record["broken"]:
                    break

    def _inject(self, harm):
        asleep, awake = self._random.sample("ab", 2)
        self._until_served(asleep)
        self._until_served(awake)
        with ThreadPoolExecutor() as threads, ExitStack() as harms:
            if harm in ("kill awake engine", "disconnect while queued"):
                threads.submit(self._ask, awake, pause=0.3)
            waking = harm in ("kill waking engine", "kill loader", "kill launcher", "kill gateway")
            asked = threads.submit(self._ask, asleep) if waking else None
            time.sleep(self._random.uniform(0, 0.15))
            struck = self._strike(harm, asleep, awake, harms, asked)
            if asked:
                asked.result()
        if harm == "kill gateway":
            self._gateway.process.wait()
            self._site.check_host()
            return True
        self._until_served(asleep)
        self._until_served(awake)
        if "Traceback" in self._gateway.log:
            raise Broken("crash in the gateway")
        self._until(
            lambda: not any(r["running"] or r["queued"] for r in self._gateway.status().values())
        )
        if len(self._engines("a") + self._engines("b")) > 2:
            raise Broken(f"leaked processes: {self._gateway.family()}")
        return struck

    def _strike(self, harm, asleep, awake, harms, asked):
        gateway = self._gateway
        if harm.endswith("engine"):
            return targets.kill(self._engines(awake if "awake" in harm else asleep))
        if harm == "kill gateway":
            return targets.kill([gateway.process.pid])
        if harm == "kill launcher":
            children = targets.below(gateway.process.pid)
            engines = set(self._engines(asleep))
            return targets.kill([it for it in children if engines & {*targets.below(it)}][:1])
        if harm == "kill loader":
            while not asked.done():
                if targets.kill(
                    list(filter(targets.is_loader, targets.below(gateway.process.pid)))
                ):
                    return True
                time.sleep(0.002)
            return False
        if harm == "bad reload":
            verdict = gateway.reload("models: {a: {comand: 2024-13-01}}")
            gateway.write(_CONFIG)
            if "Not reloaded" not in verdict:
                raise Broken(f"wrong reload: {verdict}")
        elif harm == "fill gpu":
            os.environ.update(SIMULATED_GPUS=str(self._site.gpu.folder))
            (free,) = Devices(self._site.gpu_environment).free()
            harms.enter_context(self._site.gpu.occupied(free))
            self._ask(asleep)
        else:
            body = {"model": asleep if "queued" in harm else awake, "stream": True}
            body |= {"max_tokens": 10**6, "pause": 0.01}
            with (
                suppress(httpx.TimeoutException),
                gateway.http.stream("POST", "/v1/completions", json=body, timeout=0.1) as reply,
            ):
                next(reply.iter_raw(), None)
        return True

    def _engines(self, model):
        family = targets.below(self._gateway.process.pid)
        return [it for it in family if f"small_server.py\0{model}\0" in targets.read(it, "cmdline")]

    def _ask(self, model, **more):
        """Whether it was served. A refusal is in order; a wrong answer is not."""
        try:
            reply = self._gateway.http.post(
                "/v1/completions", json={"model": model, **more}, timeout=PATIENCE
            )
        except httpx.TimeoutException:
            raise Broken(f"hang: {self._gateway.status()}") from None
        except httpx.TransportError:
            return False
        if reply.status_code in (502, 503):
            return False
        if not reply.is_success:
            raise Broken(f"wrong status: {reply.status_code} {reply.text}")
        found = model, reply.json()["choices"][0]["text"]
        if self._digests.setdefault(reply.json()["id"], found) != found:
            raise Broken(f"wrong answer: {reply.text}")
        return True

    def _until_served(self, model):
        self._until(lambda: self._ask(model))

    def _until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if self._gateway.process.poll() is not None or time.monotonic() > deadline:
                raise Broken("no recovery of the gateway")
            time.sleep(0.2)

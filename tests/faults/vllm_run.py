"""Faults in restores of real vLLM, on the CPU. A cold start is slow, so there is one capture."""

import random
import subprocess
import sys
import time
from contextlib import closing

from tests.faults import targets
from tests.faults.site import PATIENCE, Broken
from tests.support import servers, tiny_model
from tests.vllm.servers import BIN, INFO, ON_CPU

HARMS = ["kill starting launcher", "kill starting engine", "kill engine", "kill sleeping engine"]


class VllmRun:
    def __init__(self, site, seed):
        self._site, self._random, self._folder = site, random.Random(seed), site.top / "vllm"
        self._tokens = None

    def faults(self, count):
        if count:
            (model := self._folder / "model").mkdir(parents=True)
            self._flags = [tiny_model.write(model), "--served-model-name", servers.MODEL, *ON_CPU]
            self._serve("auto")
        for at in range(count):
            harm = HARMS[at % len(HARMS)]
            record = {"fault": f"{harm} (vllm)", "outcome": "restored", "broken": None}
            try:
                record["struck"] = self._inject(harm)
                self._site.check_host()
                self._serve("require")
            except (AssertionError, subprocess.SubprocessError) as error:
                record |= {"struck": True, "broken": f"{type(error).__name__}: {error}"}
            yield record

    def _launch(self, mode):
        flags = [*self._flags, "--host=127.0.0.1", f"--snapshot-mode={mode}"]
        env = servers.node(self._folder, **self._site.environment)
        env["TMPDIR"] = str(self._folder)  # torch leaves its own cache there
        return servers.Launched(BIN / "vllm-fast-launch", flags, env, self._folder)

    def _serve(self, mode):
        seen = self._launch(mode).observe("none", INFO)
        self._tokens = self._tokens or seen.tokens
        if seen.info["origin"] == "cold" or seen.tokens != self._tokens:
            raise Broken(f"wrong answer, or no snapshot: {seen.tokens} {seen.log[-1500:]}")
        self._site.check_host()

    def _inject(self, harm):
        with closing(self._launch("require")) as server:
            pid = server.process.pid
            if "starting" in harm:
                server.wait_for(lambda: targets.below(pid))
                time.sleep(self._random.uniform(0, 1))
            else:
                server.ready()
            if "sleeping" in harm:
                suspend = [sys.executable, "-m", "ray_ckpt.cli", "suspend", str(pid)]
                subprocess.run(suspend, check=True, capture_output=True, timeout=PATIENCE)
            below = targets.below(pid)
            cores = [it for it in below if "EngineCore" in targets.read(it, "cmdline")]
            struck = targets.kill([pid] if "launcher" in harm else cores or below)
            server.process.wait(PATIENCE)  # a server without its engine must not linger
            return struck

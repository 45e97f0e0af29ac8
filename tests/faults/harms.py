"""Does one harm: to a process while it runs, or to a stored file."""

import fnmatch
import os
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ray_ckpt.gpu.devices import Devices
from tests.faults import owner as tasks
from tests.faults import plan, targets
from tests.faults.owner_client import Owner
from tests.faults.site import PATIENCE, Broken

NEW_KERNEL = {"KERNEL": "new"}
IMPATIENT = {"RAY_CKPT_STORE_TIMEOUT": "2"}


def start_owner(fault, place, node, env=None, **options):
    if fault.during == "prefetch":
        options |= {"task": tasks.prefetch, "folder": place.stocked}
    return Owner(place, node, env=env, **options)


class Disturbance:
    """One harm, at a moment at which the owner waits for it."""

    def __init__(self, fault, place, chance):
        self._fault, self._place, self._chance = fault, place, chance
        self._struck, self._harms = threading.Event(), ExitStack()
        self._throttled_until = 0

    def run(self, node, record):
        fault, place = self._fault, self._place
        method, _, ending = fault.at.partition(" ")
        options = {} if method.isupper() else {"pause_at": fault.at}
        if fault.during == "sleep":
            options["sleep"] = fault.at != "gpu.checkpoint" and self._chance.random() < 0.5
        env = {"RAY_CKPT_STORE_TIMEOUT": "60"}
        env |= IMPATIENT if fault.harm in ("stall store", "stop store") else {}
        env |= NEW_KERNEL if fault.during == "successor" else {}
        reached = threading.Lock()

        def on_request(this_method, path):
            matches = this_method == method and path.partition("?")[0].endswith(ending)
            if matches and reached.acquire(blocking=False):
                started.wait()
                self._owner.messages.put({"paused": path})
                self._struck.wait(PATIENCE)
            return 503 if time.monotonic() < self._throttled_until else None

        def on_pause():
            record["struck"] = self._strike(node)
            self._go_on()

        started = threading.Event()
        with self._harms, ExitStack() as always:
            always.callback(self._struck.set)
            if place.bucket:
                relay = place.bucket.relay
                always.callback(vars(relay).update, state="up", on_request=relay.on_request)
                relay.on_request = on_request
            self._owner = start_owner(fault, place, node, env, **options)
            started.set()
            return self._owner.follow(on_pause, on_failure=self._harms.close)

    def _go_on(self):
        if not self._struck.is_set():
            self._struck.set()
            self._owner.go_on()

    def _strike(self, node):
        """Whether there was something to hit."""
        harm, place, site = self._fault.harm, self._place, self._place.site
        if harm.startswith("kill"):
            return self._kill_criu() if harm == "kill criu" else self._kill(harm)
        if harm == "fill disk":
            free = os.statvfs(site.disk)
            spare = self._chance.choice([0, 0, 1 << 16, 4 << 20])
            self._harms.callback((site.disk / "filler").unlink)
            with open(site.disk / "filler", "wb") as filler, suppress(OSError):
                os.posix_fallocate(filler.fileno(), 0, free.f_bavail * free.f_frsize - spare)
        elif harm == "fill gpu":
            os.environ.update(SIMULATED_GPUS=str(site.gpu.folder))
            (free,) = Devices(site.gpu_environment).free()
            self._harms.enter_context(site.gpu.occupied(free))
        elif harm == "refuse":
            self._harms.enter_context(site.gpu.behaving("refuse"))
        elif harm == "collect":
            place.collect(keep=0)
        elif harm == "clear cache":
            Owner(place, node, task=tasks.command, words=["cache", "clear"]).follow()
        elif harm == "replace data":
            place.release(in_place=False)
        elif harm == "start beside":
            # It takes over the download that hangs, after half of this time.
            outcome = Owner(place, node, env={"RAY_CKPT_STORE_TIMEOUT": "10"}).follow()
            if not outcome or outcome["origin"] != "restored":
                raise Broken(f"no restore beside a prefetch: {outcome}")
        elif harm == "throttle store":
            self._throttled_until = time.monotonic() + 1
        elif harm in plan.DAMAGE:
            damage(harm, "_chunks/*device*.blob", place, node, self._chance)
        else:
            place.bucket.relay.state = "stalled" if harm == "stall store" else "down"
        return True

    def _kill(self, harm):
        if self._chance.random() < 0.6:  # within the phase, and otherwise at its start
            self._go_on()
            time.sleep(self._chance.uniform(0, 0.03))
        if harm == "kill owner":
            return targets.kill([self._owner.pid] * self._owner.process.is_alive())
        processes = targets.below(self._owner.pid)
        if harm == "kill loader":
            return targets.kill(list(filter(targets.is_loader, processes)))
        # Where no engine runs yet, its sandbox is hit instead.
        return targets.kill(list(filter(targets.is_engine, processes)) or processes)

    def _kill_criu(self):
        self._go_on()
        while self._owner.messages.empty():
            if found := list(filter(targets.is_criu, targets.below(self._owner.pid))):
                time.sleep(self._chance.choice([0, 0.002, 0.008]))
                return targets.kill(list(filter(targets.is_criu, found[:1])))
            time.sleep(0.001)
        return False


def damage(harm, pattern, place, node, chance):
    if pattern.startswith("cached"):
        files, pattern = _Folder(node), pattern.removeprefix("cached ")
        names = [str(it.relative_to(node)) for it in node.rglob("*") if it.is_file()]
    else:
        files, names = place.bucket or _Folder(place.folder), place.files()
    # An empty file cannot be harmed.
    name = chance.choice(sorted(filter(files.read, fnmatch.filter(names, pattern))))
    data = bytearray(files.read(name))
    at = chance.randrange(len(data))
    data[at] ^= 1 << chance.randrange(8)
    if harm == "delete":
        files.delete(name)
    else:
        files.write(name, bytes(data if harm == "flip" else data[:at]))


class _Folder:
    def __init__(self, root):
        self.read = lambda name: Path(root, name).read_bytes()
        self.write = lambda name, data: Path(root, name).write_bytes(data)
        self.delete = lambda name: Path(root, name).unlink()

"""Injects faults one by one, and checks the promises after each. See benchmarks/fault_run.py."""

import fnmatch
import os
import random
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ray_ckpt.gpu.devices import Devices
from tests.faults import owner as tasks
from tests.faults import plan, targets
from tests.faults.owner_client import Owner
from tests.faults.site import PATIENCE, Broken

_ATTEMPTS = 5  # a process may be gone before it is hit
_NEW_KERNEL = {"KERNEL": "new"}


class Run:
    def __init__(self, site, seed):
        self._site, self._random = site, random.Random(seed)

    def faults(self, count, only=""):
        """A record of each fault. `only` narrows them to those with this text in their name."""
        chosen = plan.choose(self._random, len(plan.every_fault()) * count if only else count)
        for fault in [fault for fault in chosen if only in str(fault)][:count]:
            record = {"fault": str(fault), "struck": False, "outcome": None, "broken": None}
            place, chance = self._site.place(fault.place), random.Random(self._random.random())
            try:
                for _ in range(_ATTEMPTS):
                    self._inject(fault, place, chance, record)
                    place.check_files()
                    if record["struck"]:
                        break
            except Broken as error:
                record["broken"], place.stocked = str(error), None
                place.collect(keep=0, unfinished_after=0)
            self._site.forget_nodes()
            yield record

    def restores(self, count):
        """Restores in a row, by one owner. Returns what broke, if anything."""
        site, place = self._site, self._site.place("cpu local")
        try:
            self._stock(place)
            owner = Owner(place, site.new_node(), "require", starts=count)
            owner.follow()
            if bad := [one for one in owner.outcomes if one["origin"] != "restored"]:
                raise Broken(f"failed restores: {bad[:3]}")
            if len(owner.outcomes) != count or owner.last["threads"] > 2:
                raise Broken(f"leaked threads, or a crash: {owner.last}")
            site.check_host()
            place.check_files()
        except Broken as error:
            return str(error)
        return None

    def _stock(self, place):
        if not place.stocked:
            place.release()
            self._recover(place, self._site.new_node())
            place.check_files()

    def _inject(self, fault, place, chance, record):
        site, node = self._site, self._site.new_node()
        if fault.during == "capture":
            place.release()  # the snapshot in the store is stale now
        else:
            self._stock(place)
        is_damage = fault.harm in plan.DAMAGE
        if fault.during == "gc":
            outcome = self._kill_gc(place, chance, record)
        elif is_damage and fault.during == "restore":
            if fault.at.startswith("cached"):
                self._recover(place, node)
            _damage(fault.harm, fault.at, place, node, chance)
            record["struck"], outcome = True, Owner(place, node).follow()
        else:
            outcome = _Disturbance(fault, place, chance).run(node, record)
        record["outcome"] = outcome["origin"] if outcome else "owner died"
        record["reason"] = outcome and outcome["reason"]
        _check_outcome(fault, outcome)
        site.check_host()

        may_be_lost = is_damage or fault.harm == "collect"
        if not is_damage:
            place.check_snapshots()
        listed = [f"{manifest.key}/{manifest.id}" for manifest in place.manifests()]
        if place.stocked and not may_be_lost and place.stocked not in listed:
            raise Broken(f"lost snapshot: {place.stocked}")
        if fault.during == "successor":
            self._recover(place, node, _NEW_KERNEL)
            self._recover(place, site.new_node(), expected=["restored"])
        elif may_be_lost or fault.during != "sleep":
            self._recover(
                place,
                node,
                expected=["restored"]
                if listed == [place.stocked] and not may_be_lost
                else ["captured", "restored"],
            )
        site.check_host()
        for manifest in place.manifests():  # or the next failure would be too soon for another
            if manifest.replaces:
                place.repository.catalog.remove(f"{manifest.key}/{manifest.id}")
                if is_damage or not place.stocked or fault.harm == "collect":
                    place.collect(keep=0, unfinished_after=0)
                    self._recover(place, site.new_node())
                    break
        if is_damage and not fault.at.startswith("cached"):
            self._recover(place, site.new_node(), expected=["restored"])

    def _recover(self, place, node, env=None, expected=("captured", "restored")):
        """The node serves again, and the store ends up with a snapshot that restores."""
        outcome = Owner(place, node, env=env).follow()
        if outcome and outcome["origin"] != "restored" and "a short while ago" in outcome["reason"]:
            outcome = Owner(place, self._site.new_node(), env=env).follow()
        if not outcome or outcome["origin"] not in expected:
            raise Broken(f"no recovery: {outcome}")

    def _kill_gc(self, place, chance, record):
        """It removes a release that shares a chunk file with the one that stays."""
        place.release()
        self._recover(place, self._site.new_node())
        newest = place.manifests()[0]
        place.stocked = f"{newest.key}/{newest.id}"
        gc = Owner(place, self._site.new_node(), task=tasks.collect, writes=chance.randrange(9))
        gc.follow()
        record["struck"] = gc.process.exitcode == -9


def _check_outcome(fault, outcome):
    """A caller may hear that its engine was killed. Any other fault must end in an answer."""
    died = fault.harm == "kill engine" and (not outcome or "EngineDied" in str(outcome["reason"]))
    if outcome is None:
        if fault.harm not in ("kill owner", "kill gc") and not (died and "launch" in fault.place):
            raise Broken("crash of the owner")
    elif outcome["origin"] == "error":
        # A sleeper may keep nothing but the snapshot's copy of what has not changed.
        is_lost = fault.during == "sleep" and fault.harm in plan.DAMAGE
        is_cut_off = fault.harm == "kill owner" and "launch" in fault.place
        if not (died or is_lost or is_cut_off):
            raise Broken(f"unavailable: {outcome['reason']}")
    elif fault.at in ("*/manifest", "*-*/*.blob") and outcome["origin"] != "captured":
        raise Broken(f"damage must lead to a new capture: {outcome}")


class _Disturbance:
    """One harm, at a moment at which the owner waits for it."""

    def __init__(self, fault, place, chance):
        self._fault, self._place, self._chance = fault, place, chance
        self._struck, self._harms = threading.Event(), ExitStack()

    def run(self, node, record):
        fault, place = self._fault, self._place
        method, _, ending = fault.at.partition(" ")
        options = {} if method.isupper() else {"pause_at": fault.at}
        if fault.during == "sleep":
            options["sleep"] = fault.at != "gpu.checkpoint" and self._chance.random() < 0.5
        env = {"RAY_CKPT_STORE_TIMEOUT": "2" if fault.harm.endswith("store") else "60"}
        env |= _NEW_KERNEL if fault.during == "successor" else {}
        reached = threading.Lock()

        def on_request(this_method, path):
            matches = this_method == method and path.partition("?")[0].endswith(ending)
            if matches and reached.acquire(blocking=False):
                started.wait()
                self._owner.messages.put({"paused": path})
                self._struck.wait(PATIENCE)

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
            self._owner = Owner(place, node, env=env, **options)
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
        elif harm in plan.DAMAGE:
            _damage(harm, "_chunks/*device*.blob", place, node, self._chance)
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


def _damage(harm, pattern, place, node, chance):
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

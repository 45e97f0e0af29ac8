"""Injects faults one by one, and checks the promises after each. See benchmarks/fault_run.py."""

import fnmatch
import os
import random
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.faults import plan
from tests.faults.site import PATIENCE, Broken, Owner

_ATTEMPTS = 5  # a process may be gone before it is hit


class Run:
    def __init__(self, site, seed):
        self._site, self._random = site, random.Random(seed)
        self._tokens = {}  # by store: of the snapshot that it holds now

    def faults(self, count, only=""):
        """A record of each fault. `only` narrows them to those with this text in their name."""
        chosen = plan.choose(self._random, len(plan.every_fault()) * count if only else count)
        for fault in [fault for fault in chosen if only in str(fault)][:count]:
            record = {"fault": str(fault), "struck": False, "outcome": None, "broken": None}
            try:
                chance = random.Random(self._random.random())
                for _ in range(_ATTEMPTS):
                    self._inject(fault, chance, record)
                    self._site.check_files(fault.store)
                    if record["struck"]:
                        break
            except Broken as error:
                record["broken"] = str(error)
                self._tokens.pop(fault.store, None)
            self._site.forget_nodes()
            yield record

    def restores(self, count):
        """Restores in a row, by one owner. Returns what broke, if anything."""
        site = self._site
        try:
            self._stock("local")
            owner = Owner(site, "local", site.new_node(), "require", f"--starts={count}")
            owner.follow()
            good = [one for one in owner.outcomes if one.get("token") == self._tokens["local"]]
            if len(good) != count:
                raise Broken(f"failed restores: {[o for o in owner.outcomes if o not in good][:3]}")
            if owner.last["threads"] > 2:
                raise Broken(f"leaked threads: {owner.last['threads']}")
            site.check_host()
            site.check_files("local")
        except Broken as error:
            return str(error)
        return None

    def _new_weights(self, store):
        self._site.data[store].write_bytes(os.urandom(2 << 20))
        self._tokens.pop(store, None)

    def _stock(self, store):
        if store not in self._tokens:
            self._new_weights(store)
            self._recover(store, self._site.new_node())

    def _inject(self, fault, chance, record):
        site, node = self._site, self._site.new_node()
        if fault.during == "capture":
            self._new_weights(fault.store)  # the snapshot in the store is stale now
        else:
            self._stock(fault.store)
        is_damage = fault.harm in ("flip", "truncate", "delete")
        if is_damage:
            self._damage(fault, node, chance)
            record["struck"], outcome = True, Owner(site, fault.store, node, "auto").follow()
        else:
            outcome = self._disturb(fault, node, chance, record)
        record["outcome"] = outcome["origin"] if outcome else "owner died"
        record["reason"] = outcome and outcome["reason"]

        # A caller may hear that its engine was killed. Any other fault must end in an answer.
        died = fault.harm == "kill engine" and "EngineDied" in str(record["reason"])
        if record["outcome"] == "error" and not died:
            raise Broken(f"unavailable: {record['reason']}")
        if outcome is None and fault.harm != "kill owner":
            raise Broken("crash of the owner")
        if is_damage and not fault.at.startswith("cached") and record["outcome"] != "captured":
            raise Broken(f"damage must lead to a new capture: {outcome}")
        site.check_host()
        if is_damage:
            self._tokens.pop(fault.store)
        else:
            site.check_snapshots(fault.store)
        self._recover(fault.store, node)
        site.check_host()

    def _recover(self, store, node):
        """The node serves again, and the store ends up with a snapshot that restores."""
        outcome = Owner(self._site, store, node, "auto").follow()
        if outcome["origin"] == "cold" and "a short while ago" in outcome["reason"]:
            outcome = Owner(self._site, store, self._site.new_node(), "auto").follow()
        if outcome["origin"] not in ("captured", "restored"):
            raise Broken(f"no recovery: {outcome}")
        if outcome["token"] != self._tokens.setdefault(store, outcome["token"]):
            raise Broken(f"lost snapshot: {outcome}")

    def _disturb(self, fault, node, chance, record):
        site, relay = self._site, self._site.bucket.relay
        method, _, ending = fault.at.partition(" ")
        by_request, reached, struck = method.isupper(), threading.Event(), threading.Event()
        flags = [] if by_request else [f"--pause-at={fault.at}"]
        timeout = 2 if fault.harm.endswith("store") else 60
        owner = Owner(site, fault.store, node, "auto", *flags, store_timeout=timeout)

        def on_request(this_method, path):
            matches = this_method == method and path.partition("?")[0].endswith(ending)
            if matches and not reached.is_set():
                reached.set()
                owner.messages.put({"paused": path})
                struck.wait(PATIENCE)

        def go_on():
            struck.set()
            owner.go_on()

        def on_pause(_):
            record["struck"] = self._strike(fault.harm, owner, go_on, chance)
            go_on()

        relay.on_request = on_request
        try:
            return owner.follow(on_pause)
        finally:
            struck.set()
            relay.state, relay.on_request = "up", lambda *_: None
            (site.disk / "filler").unlink(missing_ok=True)

    def _strike(self, harm, owner, go_on, chance):
        """Whether there was something to hit."""
        site, pid = self._site, owner.process.pid
        if harm == "fill disk":
            free = os.statvfs(site.disk)
            spare = chance.choice([0, 0, 1 << 16, 4 << 20])
            with open(site.disk / "filler", "wb") as filler, suppress(OSError):
                os.posix_fallocate(filler.fileno(), 0, free.f_bavail * free.f_frsize - spare)
            return True
        if harm.endswith("store"):
            site.bucket.relay.state = "stalled" if harm == "stall store" else "down"
            return True
        if harm == "kill criu":
            return self._kill_criu(owner, go_on, chance)
        if chance.random() < 0.6:  # within the phase, and otherwise at its start
            go_on()
            time.sleep(chance.uniform(0, 0.03))
        if harm == "kill owner":
            return _kill([pid])
        # Where no engine runs yet, its sandbox is hit instead.
        processes = _below(pid)
        return _kill([one for one in processes if _is_engine(one)] or processes)

    def _kill_criu(self, owner, go_on, chance):
        go_on()
        while owner.messages.empty():
            if found := list(filter(_is_criu, _below(owner.process.pid))):
                time.sleep(chance.choice([0, 0.002, 0.008]))
                return _kill(list(filter(_is_criu, found[:1])))
            time.sleep(0.001)
        return False

    def _damage(self, fault, node, chance):
        site, pattern = self._site, fault.at.removeprefix("cached ")
        if fault.at.startswith("cached"):
            self._recover(fault.store, node)
        if fault.store == "s3" and pattern == fault.at:
            files = site.bucket
            names = files.files()
        else:
            files = _LocalFiles()
            names = (node if fault.store == "s3" else site.disk / "store").rglob("*")
        names = [name for name in names if fnmatch.fnmatch(str(name), f"*/{pattern}")]
        name = chance.choice(sorted(filter(files.read, names)))  # an empty file cannot be harmed
        data = bytearray(files.read(name))
        at = chance.randrange(len(data))
        data[at] ^= 1 << chance.randrange(8)
        if fault.harm == "delete":
            files.delete(name)
        else:
            files.write(name, bytes(data if fault.harm == "flip" else data[:at]))


class _LocalFiles:
    read, write, delete = map(staticmethod, (Path.read_bytes, Path.write_bytes, Path.unlink))


def _read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def _is_engine(pid):
    return "ray_ckpt.engine.worker" in _read(pid, "cmdline")


def _is_criu(pid):
    words = _read(pid, "cmdline").split("\0")
    is_shell = words[0].endswith("sh")  # the script that starts it
    named = "criu" in map(os.path.basename, words)
    return named and not is_shell and bool({"dump", "restore"} & set(words))


def _below(pid):
    """Much quicker than a walk over all processes, which CRIU could outrun."""
    found = []
    with suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            for child in map(int, _read(pid, f"task/{task}/children").split()):
                found += [child, *_below(child)]
    return found


def _kill(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return bool(pids)

"""Injects faults one by one, and checks the promises after each. See benchmarks/fault_run.py."""

import random

from tests.faults import owner as tasks
from tests.faults import plan
from tests.faults.harms import IMPATIENT, NEW_KERNEL, Disturbance, damage, start_owner
from tests.faults.owner_client import Owner
from tests.faults.site import Broken

_ATTEMPTS = 5  # a process may be gone before it is hit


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
        if fault.at.startswith("cached") or fault.during == "cached restore":
            self._recover(place, node)
        if fault.during == "gc":
            outcome = self._kill_gc(place, chance, record)
        elif is_damage and fault.during != "sleep":
            damage(fault.harm, fault.at, place, node, chance)
            record["struck"], outcome = True, start_owner(fault, place, node).follow()
        else:
            outcome = Disturbance(fault, place, chance).run(node, record)
        record["outcome"] = outcome["origin"] if outcome else "owner died"
        record["reason"] = outcome and outcome["reason"]
        _check_outcome(fault, outcome)
        if record["outcome"] == "prefetched" and fault.harm != "clear cache":
            self._restore_without_store(place, node)
        site.check_host()

        may_be_lost = is_damage or fault.harm == "collect"
        if not is_damage:
            place.check_snapshots()
        listed = [f"{manifest.key}/{manifest.id}" for manifest in place.manifests()]
        if place.stocked and not may_be_lost and place.stocked not in listed:
            raise Broken(f"lost snapshot: {place.stocked}")
        if fault.during == "successor":
            self._recover(place, node, NEW_KERNEL)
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

    def _restore_without_store(self, place, node):
        place.bucket.relay.state = "down"
        try:
            self._recover(place, node, IMPATIENT, expected=["restored"])
        finally:
            place.bucket.relay.state = "up"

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
    elif outcome["origin"] != (required := _required_origin(fault) or outcome["origin"]):
        raise Broken(f"not {required}: {outcome}")


def _required_origin(fault):
    """None where the fault may leave a start cold, or a prefetch undone."""
    is_prefetch = fault.during == "prefetch"
    if fault.at in ("*/manifest", "*-*/*.blob"):
        return "not prefetched" if is_prefetch else "captured"
    if fault.during == "cached restore":
        was_removed = (fault.harm, fault.at) == ("collect", "lookup")
        return "captured" if was_removed else "restored"
    if is_prefetch:
        return "prefetched" if fault.harm in ("throttle store", "start beside") else None
    if fault.harm in ("clear cache", "throttle store"):
        return "captured" if fault.during == "capture" else "restored"
    return None

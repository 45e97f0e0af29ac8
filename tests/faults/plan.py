"""Every fault that a run can inject, and a seeded choice among them."""

import itertools
from typing import NamedTuple

RESTORE = ["lookup", "sandbox", "unpack", "criu", "pages", "hooks", "canary", "activate"]
CAPTURE = ["init", "warmup", "first canary", "quiesce", "inputs", "dump", "pack"]
CAPTURE += [*RESTORE[1:-1], "publish", "retire", "activate"]
# Requests to the S3 server, as the method and how the path ends.
UPLOAD, DOWNLOAD = ["PUT .blob", "PUT /manifest"], ["GET /manifest", "GET .blob"]


class Fault(NamedTuple):
    harm: str
    during: str  # "capture" or "restore"
    at: str  # a phase or a request; for damage, the files to choose from
    store: str  # "local" or "s3"

    def __str__(self):
        return f"{self.harm} at {self.at} of a {self.during} ({self.store})"


def every_fault():
    def faults(harms, during, places, stores=("local",)):
        return itertools.starmap(Fault, itertools.product(harms, [during], places, stores))

    kills, damage = ["kill owner", "kill engine"], ["flip", "truncate", "delete"]
    outages, both = ["stall store", "stop store"], ["local", "s3"]
    return [
        *faults(kills, "capture", CAPTURE),
        *faults(kills, "restore", RESTORE, both),
        *faults([*kills, *outages], "capture", UPLOAD, ["s3"]),
        *faults([*kills, *outages], "restore", DOWNLOAD, ["s3"]),
        *faults(outages, "capture", ["lookup", "quiesce", "publish"], ["s3"]),
        *faults(["kill criu"], "capture", ["dump", "criu"], both),
        *faults(["kill criu"], "restore", ["criu"], both),
        *faults(damage, "restore", ["manifest", "*.blob"], both),
        *faults(damage, "restore", ["cached manifest", "cached *.blob"], ["s3"]),
        *faults(["fill disk"], "capture", ["lookup", "inputs", "dump", "pack", "publish"], both),
        *faults(["fill disk"], "restore", ["lookup", "sandbox"], both),
    ]


def choose(random, count):
    """One of each harm comes first. Then no fault repeats until all have been chosen."""
    chosen = []
    while len(chosen) < count:
        faults = every_fault()
        random.shuffle(faults)
        firsts = list({fault.harm: fault for fault in faults}.values())
        chosen += firsts + [fault for fault in faults if fault not in firsts]
    return chosen[:count]

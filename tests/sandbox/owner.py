"""An owner to run in a container: starts two engines and prints what it saw as JSON."""

import json
import multiprocessing
import os
import sys

from ray_ckpt import Engine


class Worker:
    def __init__(self):
        self.token = os.urandom(8).hex()
        self.lock = multiprocessing.Lock()
        with open(sys.executable, "rb") as program, open("weights", "wb") as weights:
            weights.write(program.read() * 100)
        self.weights = open("weights", "rb")  # noqa: SIM115

    def report(self):
        with open("/proc/self/status") as status:
            fields = dict(line.split(":", 1) for line in status)
        rights = {name: int(fields[name], 16) for name in ("CapEff", "CapPrm", "CapAmb")}
        return {"token": self.token, "uids": os.getresuid(), "groups": os.getgroups(), **rights}


if __name__ == "__main__":
    os.chdir(os.environ["HOME"])
    network = sys.argv[1]
    with Engine.start(Worker, network=network) as one, Engine.start(Worker, network=network) as two:
        seen = [
            {"origin": engine.info.origin, "reason": engine.info.reason, **engine.call("report")}
            for engine in (one, two)
        ]
    print(json.dumps(seen))

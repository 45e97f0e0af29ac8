"""Run as a script, it is an owner whose server runs some code, and prints what happened as JSON.

The server has no network at all and no token. huggingface_hub reads its settings once, so each
test needs an owner of its own.
"""

import json
import os
import subprocess
import sys

from ray_ckpt.workloads.server import plan
from ray_ckpt.workloads.server.hub_relay import HubRelay
from ray_ckpt.workloads.server.progress import Progress

SERVER = """
import sys
from ray_ckpt.workloads.server.inside import hub_client
hub_client.install()
from huggingface_hub import *
try:
    print(eval(sys.argv[1]), end="")
except Exception as error:
    print(type(error).__name__, end="")
    sys.excepthook(*sys.exc_info())
"""


def main():
    env = {**os.environ, "RAY_CKPT_RUN_DIR": os.getcwd()}
    relay = HubRelay(plan.withhold(env, "API_KEY")["HF_TOKEN"], Progress())
    relay.listen(os.getcwd(), os.pipe()[0])
    command = ["unshare", "--net", sys.executable, "-c", SERVER, sys.argv[1]]
    result = subprocess.check_output(command, env=env, text=True)
    print(json.dumps({"result": result, "failures": relay.failures}))


if __name__ == "__main__":
    main()

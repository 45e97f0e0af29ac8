"""The command that is timed: it starts an Engine, reports its first result, and awaits orders."""

import json
import os
import sys
import time
from typing import Any

from ray_ckpt import CheckpointError, Engine


def main() -> None:
    model, size, store, mode, method, fd = sys.argv[1:]
    imported = time.monotonic()
    with open(int(fd), "w", buffering=1) as answers:
        try:
            with _start(model, int(size), store, mode, method) as engine:
                started = time.monotonic()
                result = engine.call("infer")
                times = {"imported": imported, "started": started, "answered": time.monotonic()}
                info = {name: getattr(engine.info, name) for name in engine.info.__struct_fields__}
                print(json.dumps({"value": {"result": result, **times, **info}}), file=answers)
                for order in sys.stdin:
                    print(json.dumps({"value": _obey(engine, order.strip())}), file=answers)
        except CheckpointError as error:
            print(json.dumps({"error": str(error)}), file=answers)


def _start(model: str, size: int, store: str, mode: Any, method: str) -> Engine:
    if method != "stock":
        return Engine.start(model, args=(size,), store=store, mode=mode)
    # The baseline is no option of the public interface.
    from ray_ckpt.engine import api, hosted, lifecycle
    from ray_ckpt.settings import Options

    loop = api._Loop()
    workload = hosted.ClassWorkload(model, (size,), {}, loop.loop)
    # Without the allocator library, the driver's abstract socket needs a network of its own.
    options = Options(store=store, mode=mode, network="private", stock=True)
    return Engine(workload, lifecycle.start(workload, options), loop)


def _obey(engine: Engine, order: str) -> Any:
    if order == "resident":
        return sum(map(_resident, [os.getpid(), *engine._replica.tree.host_pids()]))
    if order in ("suspend", "resume"):
        began = time.monotonic()
        getattr(engine, order)()
        return time.monotonic() - began
    return engine.call(order)


def _resident(pid: int) -> int:
    with open(f"/proc/{pid}/status") as status:
        return sum(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon:"))


if __name__ == "__main__":
    main()

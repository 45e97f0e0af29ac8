"""The command that is timed: it starts an Engine, reports its first result, and awaits orders."""

import json
import os
import sys
import time
from typing import Any

from ray_ckpt import CheckpointError, Engine
from ray_ckpt.node.memory import resident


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
    if method != "ray-ckpt":
        from ray_ckpt.bench import baseline

        baseline.stock()
    # Without the allocator library, the driver's abstract socket needs a network of its own.
    network: Any = "private" if method == "stock" else "host"
    return Engine.start(model, args=(size,), store=store, mode=mode, network=network)


def _obey(engine: Engine, order: str) -> Any:
    if order == "resident":
        return sum(map(resident, [os.getpid(), *engine._replica.tree.host_pids()]))
    if order in ("suspend", "resume"):
        began = time.monotonic()
        getattr(engine, order)()
        return time.monotonic() - began
    return engine.call(order)


if __name__ == "__main__":
    main()

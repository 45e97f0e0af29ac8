"""The command that a Trial times. It starts an Engine and reports its first result.

It then reads names of methods from standard input, and reports the result of each.
"""

import json
import os
import sys
import time
from contextlib import suppress
from typing import Any

from ray_ckpt import CheckpointError, Engine
from ray_ckpt.node.memory import resident


def main() -> None:
    model, arguments, store, mode, network, method, fd = sys.argv[1:]
    imported = time.monotonic()
    # The command that started us gets the same Ctrl-C, and reports it.
    with suppress(KeyboardInterrupt), open(int(fd), "w", buffering=1) as answers:
        try:
            with _start(model, json.loads(arguments), store, mode, network, method) as engine:
                started = time.monotonic()
                result = engine.call("infer")
                times = {"imported": imported, "started": started, "answered": time.monotonic()}
                info = {name: getattr(engine.info, name) for name in engine.info.__struct_fields__}
                print(json.dumps({"value": {"result": result, **times, **info}}), file=answers)
                for request in sys.stdin:
                    print(json.dumps({"value": _answer(engine, request.strip())}), file=answers)
        except CheckpointError as error:
            print(json.dumps({"error": error.to_plain()}), file=answers)


def _start(
    model: str, arguments: list[Any], store: str, mode: Any, network: Any, method: str
) -> Engine:
    if method != "ray-ckpt":
        from ray_ckpt.bench import baseline

        baseline.stock()
    return Engine.start(model, args=arguments, store=store, mode=mode, network=network)


def _answer(engine: Engine, request: str) -> Any:
    if request == "resident":
        return sum(map(resident, [os.getpid(), *engine._replica.tree.host_pids()]))
    if request in ("sleep", "wake"):
        change = engine.suspend if request == "sleep" else engine.resume
        began = time.monotonic()
        change()
        return time.monotonic() - began
    return engine.call(request)


if __name__ == "__main__":
    main()

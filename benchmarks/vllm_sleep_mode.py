"""vLLM's own sleep mode at level 1, to set beside sleep_wake.py and gateway_swap.py.

    scripts/loopback.py .tools/vllm/bin/python benchmarks/vllm_sleep_mode.py --work DIR \\
        --shape 8b --tokenizer FOLDER_WITH_SMOLLM2S_JSON_FILES

Two servers take turns on a GPU. Their KV caches are small, so that both can start at once.
"""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import server_setup
from served_model import Model
from server_setup import say

FLAGS = "--enable-sleep-mode", "--kv-cache-memory-bytes=13G", "--gpu-memory-utilization=0.3"


def main() -> None:
    parser = server_setup.parser(__doc__, needs_shape=True)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--step-limit", type=float, default=600, help="seconds for one server")
    model, rows = Model("vllm", 0, args := parser.parse_args()), []

    with (
        closing(model.launch("sleep-mode-1", *FLAGS)) as old,
        closing(model.launch("sleep-mode-2", *FLAGS)) as new,
        ThreadPoolExecutor() as threads,
    ):
        list(threads.map(lambda it: it.first_token(*model.kind.first_request), (old, new)))
        # The first sleep takes many seconds, to pin host memory.
        list(threads.map(lambda it: it.call("/sleep?level=1", {}), (old, new)))
        old.call("/wake_up", {})
        for _ in range(1 + args.runs):
            model.sample(old)
            time.sleep(1)
            began = time.perf_counter()
            old.call("/sleep?level=1", {})
            asleep = time.perf_counter()
            new.call("/wake_up", {})
            new.call(*model.kind.first_request)
            answered = time.perf_counter()
            rows.append((asleep - began, answered - asleep, answered - began))
            say("  sleep {:.3f} s, to the first token {:.3f} s".format(*rows[-1]))
            old, new = new, old
    medians = map(statistics.median, zip(*rows[1:], strict=True))
    print(json.dumps(dict(zip(("sleep", "wake to first token", "swap"), medians, strict=True))))


if __name__ == "__main__":
    main()

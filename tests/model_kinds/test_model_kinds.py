"""Each kind of model restores and wakes under each server, with the server's default kernels.

GPU time is scarce, so a case goes on after a step has failed, and reports all of its steps.
"""

import functools
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.servers import served_model
from benchmarks.servers.process import ON_GPU
from benchmarks.shared import PROJECT
from ray_ckpt.gpu.sleep_plan import ASLEEP, EVERYTHING, STANDBY, SleepPlan
from ray_ckpt.workloads.server.control import Launcher
from tests.model_kinds import conversations
from tests.model_kinds.case import KINDS, SECONDS, Case, is_installed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.timeout(SECONDS + 60),
]
# Only whole chunks of 2 MiB are left out, so the edges of each buffer are missing from the count.
LEAST_SHARE_LEFT_OUT = 0.9
# The first is the default of `ray-ckpt suspend`, and the gateway uses the other two.
PLANS_THAT_KEEP_CONVERSATIONS = {
    "kept_asleep": ASLEEP,
    "kept_resident": SleepPlan(keeps=EVERYTHING, repeats=True, has_lazy_cache=True),
    "kept_standby": SleepPlan(repeats=True, has_lazy_cache=True),
}


class Report:
    def __init__(self, case):
        self.case = case
        self.seconds = {}
        self.sizes = {}
        self.texts = {}
        self.failures = {}

    @contextmanager
    def step(self, name):
        try:
            yield
        except Exception as error:
            self.failures[name] = f"{type(error).__name__}: {error}"[:400]

    @contextmanager
    def timed(self, name):
        began = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - began

    def is_normal(self, name):
        """Whether this step gave, for each request, a text that the normal launch gave."""
        pairs = zip(self.texts[name], self.texts.get("normal", []), strict=False)
        return "normal" in self.texts and all(set(ours) & set(normal) for ours, normal in pairs)

    def line(self):
        seconds = " ".join(f"{name}={value:.1f}" for name, value in self.seconds.items())
        sizes = " ".join(f"{name}={value / 1e6:.0f}" for name, value in self.sizes.items())
        equal = [name for name in self.texts if name != "normal" and self.is_normal(name)]
        verdict = f"FAILED {self.failures}" if self.failures else "passed"
        return f"{self.case.name} | s: {seconds} | MB: {sizes} | equal text: {equal} | {verdict}"


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    """A folder that the workers of pytest-xdist share."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    return Path(os.environ.get("KINDS_WORK") or shared / "kinds").resolve()


@pytest.mark.parametrize("server", ["sglang", "vllm"])
@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_a_normal_launchs_text_and_its_cache_pools_are_left_out(server, kind, work):
    if not is_installed(server):
        pytest.skip(f"needs KINDS_{server.upper()}_PYTHON or KINDS_{server.upper()}_PYTHONPATH")
    logs = Path(os.environ.get("KINDS_LOGS") or work / "logs").resolve()
    logs.mkdir(parents=True, exist_ok=True)
    case = Case(server, kind, work, logs)
    report = Report(case)

    case.delete_files()
    if server == "vllm":
        # A vLLM that compiles can differ in the last bits from one that loads what was compiled.
        # So both the capture and the normal launch must load. This launch's text is only reported.
        launch_normally(case, report, "compiling")
    with report.step("capture"):
        report.seconds["capture"] = case.capture("capture", case.fast_command("create"))
    with ThreadPoolExecutor() as threads:
        threads.submit(launch_normally, case, report, "normal")
        if "capture" not in report.failures:
            with report.step("restore"):
                restore_and_sleep(case, report)
        case.delete_files()
    if "normal" in report.texts:
        compare(case, report)

    case.log("texts").write_text(json.dumps(report.texts, indent=1))
    with (logs / "results.txt").open("a") as results:
        print(report.line(), file=results)
    print(report.line())
    assert not report.failures


def launch_normally(case, report, name):
    with report.step(name), case.running(name, case.normal_command()) as server:
        report.seconds[name] = server.first_token(*case.kind.first_request)
        server.wait_until_healthy()
        report.texts[name] = case.texts(server)


def restore_and_sleep(case, report):
    with case.on_a_new_node() as server, ended_at(case.deadline, server):
        report.seconds["restore"] = server.first_token(*case.kind.first_request)
        info, _ = case.kind.start_info(server)
        assert info["origin"] == "restored", info
        report.sizes["snapshot"] = info["size"]
        with report.step("inspect"):
            note_snapshot_sizes(case, info["key"], report)
        with report.step("restored"):
            report.texts["restored"] = case.texts(server)
        for name, plan in {"standby": STANDBY, "asleep": ASLEEP}.items():
            with report.step(name), closing(Launcher.find(server.pid)) as launcher:
                case.fill_cache(server)
                with report.timed(name):
                    launcher.sleep(replace(plan, conversation_ram=0), 60)
                sizes = launcher.sizes()
                report.sizes[f"{name}_left_out"] = sizes.left_out
                report.sizes[f"{name}_copied"] = sizes.saved_in_ram
                with report.timed(f"{name}_wake"):
                    launcher.wake()
                report.texts[name] = case.texts(server)
        for name, plan in PLANS_THAT_KEEP_CONVERSATIONS.items():
            with report.step(name), closing(Launcher.find(server.pid)) as launcher:
                conversations.check_next_turn(server, launcher, plan)
                report.texts[name] = case.texts(server)
                report.sizes["unbacked"] = launcher.sizes().unbacked
        with report.step("pause"), closing(Launcher.find(server.pid)) as launcher:
            plan = PLANS_THAT_KEEP_CONVERSATIONS["kept_standby"]
            conversations.check_pause(server, launcher, plan)
            if case.name.endswith("vision"):
                ask = functools.partial(case.ask_about_image, server)
                conversations.check_pauses_among_images(launcher, plan, ask)


@contextmanager
def ended_at(deadline, server):
    """A sleep and a wake have no time limit of their own, but fail once the server has ended."""
    timer = threading.Timer(deadline - time.monotonic(), server.close)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def note_snapshot_sizes(case, key, report):
    store = served_model.store(case.args)
    command = [sys.executable, "-m", "ray_ckpt.cli", "inspect", key, "--store", store, "--json"]
    env = os.environ | {"RAY_CKPT_KEY": case.env["RAY_CKPT_KEY"]}
    (snapshot,) = json.loads(subprocess.check_output(command, env=env, cwd=PROJECT, timeout=60))
    assert snapshot["sealed"]
    if ON_GPU:
        facts = snapshot["facts"]
        report.sizes["gpu"] = facts["gpu_bytes"]
        report.sizes["gpu_stored"] = facts["gpu_bytes"] - facts["gpu_zero_bytes"]
        report.sizes["driver"] = facts["gpu_driver_bytes"]
        report.sizes["snapshot_left_out"] = facts["gpu_unused_bytes"]


def compare(case, report):
    for name, texts in report.texts.items():
        with report.step(f"{name} text"):
            assert name == "compiling" or report.is_normal(name), texts
    if not ON_GPU:
        return
    sizes = report.sizes
    sizes["pools"] = pools = case.pool_bytes()
    for name, size in sizes.items():
        with report.step(name):
            if name == "pools":
                assert size > 0, "the server's log does not give their size"
            elif name == "gpu_stored":
                assert size <= sizes["gpu"] - LEAST_SHARE_LEFT_OUT * pools
            elif name == "unbacked":
                assert size > 0 or case.name == "sglang-window", "its KV cache has all its memory"
            elif name.endswith("_left_out"):
                assert size >= LEAST_SHARE_LEFT_OUT * pools
            elif name.endswith("_copied"):  # work buffers change too, but are much smaller
                assert size < pools / 2

"""Starts a replica: from a snapshot if one may be used, else cold, capturing where it can."""

import logging
from contextlib import ExitStack, closing, suppress

from ray_ckpt.engine import lookup
from ray_ckpt.engine.info import Origin
from ray_ckpt.engine.replica import Replica
from ray_ckpt.engine.restore import restore
from ray_ckpt.engine.start import Start, log, translated
from ray_ckpt.engine.state import State
from ray_ckpt.engine.tree import Tree
from ray_ckpt.engine.workload import Workload
from ray_ckpt.errors import (
    CheckpointError,
    ConfigError,
    Damaged,
    NoRoom,
    NoSnapshot,
    NotCapturable,
    RestoreFailed,
    StoreError,
    Unsupported,
)
from ray_ckpt.gpu import host as gpu_host
from ray_ckpt.gpu.restore import Loader
from ray_ckpt.process import criu
from ray_ckpt.settings import Options
from ray_ckpt.store import memory
from ray_ckpt.store.repository import Snapshot

# Long enough to spare a burst of starts the same failure, short enough to notice a repair.
_REMEMBER_SECONDS = 600


def start(workload: Workload, options: Options) -> Replica:
    run = Start(workload, options)
    if run.mode == "off":
        run.obstacle = NoSnapshot('the mode is "off"')
        return _start_cold(run)
    try:
        with suppress(lookup.Outdated):
            return _restore(run, hopeful=True)
        return _restore(run, hopeful=False)
    except ConfigError:
        raise
    except Exception as error:
        run.obstacle = translated(error, RestoreFailed)
    if run.mode == "require":
        message = f'Cannot restore {workload.name}, and the mode is "require": {run.obstacle}'
        raise type(run.obstacle)(message) from run.obstacle.__cause__
    if run.mode == "auto" and run.key and isinstance(run.obstacle, NoSnapshot | Damaged):
        return _capture(run, run.key)
    return _start_cold(run)


def explain(workload: Workload, options: Options) -> tuple[bool, str]:
    """Whether this node would restore the workload, and why."""
    run = Start(workload, options)
    if run.mode == "off":
        return False, 'the mode is "off"'
    try:
        snapshot = lookup.find(run, run.identify()).snapshot
        with closing(snapshot), closing(run.new_tree()) as tree:
            criu.checked_version(criu.find())
            tree.sandbox.wait_until_ready()
            return True, f"the snapshot {run.key} holds (tier: {snapshot.tier})"
    except ConfigError:
        raise
    except CheckpointError as error:
        return False, str(error)


def _restore(run: Start, hopeful: bool) -> Replica:
    loader: Loader | None = None

    def start_loader(state: State) -> None:
        nonlocal loader
        if state.device and not loader:  # its CUDA context takes longer than our checks
            loader = Loader(run.launch.env)

    try:
        with ExitStack() as on_failure:
            with run.phases("lookup"):
                criu.find()
                tree = on_failure.enter_context(closing(run.new_tree()))
                found = lookup.find(run, run.identify(), start_loader, hopeful)
            snapshot = on_failure.enter_context(closing(found.snapshot))
            try:
                restore(run, tree, found, loader, "restored")
                replica = _activate(run, Replica(run, tree, snapshot), "restored")
            except lookup.Outdated:
                raise
            except Exception as error:
                found.confirm()  # an outdated snapshot is a miss, whatever else went wrong
                _judge(snapshot, error)
                raise
            on_failure.pop_all()
            return replica
    finally:
        if loader:
            loader.close()


def _judge(snapshot: Snapshot, error: Exception) -> None:
    """After a failed restore: discard the snapshot, or have this node avoid it for a while."""
    if isinstance(error, ConfigError | NoRoom | StoreError | Unsupported):
        return  # they cost little to find again, and may be gone by then
    topic = lookup.failure_topic(snapshot.manifest)
    if not isinstance(error, Damaged):
        memory.remember(topic, str(translated(error, RestoreFailed)), _REMEMBER_SECONDS)
    elif snapshot.confirms_damage():
        snapshot.discard()
    else:
        why = (
            f"{str(error).rstrip('.')}. A second reading did not confirm that, so the "
            "snapshot stays. If it recurs, check this node's RAM, disk and GPU."
        )
        memory.remember(topic, why, _REMEMBER_SECONDS)
        raise RestoreFailed(why) from error


def _capture(run: Start, key: str) -> Replica:
    from ray_ckpt.engine.capture import Capture, sandbox_at_fault, spawn_recorded
    from ray_ckpt.process.recording import InputsChanged

    topic = f"capture {key}"
    try:
        if why := memory.recall(topic):
            raise NotCapturable(f"{why} (That was a short while ago; it is tried again later.)")
        criu.checked_version(criu.find())
        original = _ready_sandbox(run)
    except CheckpointError as error:
        run.obstacle = error
        return _start_cold(run)

    with ExitStack() as cleanup:
        cleanup.callback(original.close)
        try:
            run.open_network(original)
            spawn_recorded(run, original)
        except (CheckpointError, OSError) as error:
            run.obstacle = translated(error, Unsupported)
            cleanup.close()
            return _start_cold(run, sandbox=False)
        try:
            _warm(run, original)
        except Exception:
            if why := sandbox_at_fault(run, original):
                run.obstacle = NotCapturable(f"cannot snapshot {run.workload.name}: {why}")
                cleanup.close()
                return _start_cold(run, sandbox=False)
            if not (why := gpu_host.interference(original.sandbox.folder)):
                raise
            run.obstacle = NotCapturable(f"cannot snapshot {run.workload.name}: {why}")
            memory.remember(topic, str(run.obstacle), _REMEMBER_SECONDS)
            cleanup.close()
            return _start_cold(run)
        capture = Capture(run, key, original)
        with ExitStack() as attempt:
            attempt.callback(capture.discard)
            try:
                replica = capture.run()
            except Exception as error:
                failure = translated(error, NotCapturable)
                why = f"cannot snapshot {run.workload.name}: {failure}"
                run.obstacle = type(failure)(why)
                if not isinstance(failure, NoRoom | StoreError | InputsChanged):
                    memory.remember(topic, why, _REMEMBER_SECONDS)
            else:
                with run.phases("retire"):
                    original.close()
                return _activate(run, replica, "captured")
            try:
                capture.undo()
                replica = _activate(run, Replica(run, original), "cold")
            except Exception as error:
                log.warning("%s did not survive the attempt: %s", run.workload.name, error)
            else:
                cleanup.pop_all()
                return replica
    return _start_cold(run)


def _ready_sandbox(run: Start) -> Tree:
    tree = run.new_tree()
    try:
        tree.sandbox.wait_until_ready()
    except BaseException:
        tree.close()
        raise
    return tree


def _start_cold(run: Start, sandbox: bool = True) -> Replica:
    try:
        # Without a snapshot, only a private network is worth a sandbox.
        wanted = sandbox and run.options.network == "private" and run.mode != "off"
        tree = _ready_sandbox(run) if wanted else run.new_tree(isolated=False)
    except Unsupported:
        tree = run.new_tree(isolated=False)
    with ExitStack() as on_failure:
        on_failure.callback(tree.close)
        run.open_network(tree)
        tree.spawn([], {})
        _warm(run, tree)
        on_failure.pop_all()
    return _activate(run, Replica(run, tree), "cold")


def _warm(run: Start, tree: Tree) -> None:
    with run.phases("init"):
        run.workload.initialize(tree)
    with run.phases("warmup"):
        run.workload.warmup(tree)


def _activate(run: Start, replica: Replica, origin: Origin) -> Replica:
    facts = replica.snapshot_facts()
    try:
        with run.phases("activate"):
            run.workload.activate(replica.tree, run.info(origin, **facts))
    except BaseException:
        replica.close()
        raise
    replica.info = info = run.info(origin, **facts)
    unwanted = origin == "cold" and run.mode != "off"
    log.log(logging.WARNING if unwanted else logging.INFO, "%s", info.describe(run.workload.name))
    return replica

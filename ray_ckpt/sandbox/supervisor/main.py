"""The supervisor's main loop, and the methods that the owner calls.

The supervisor is PID 1 of an isolated sandbox, and otherwise just the engine's parent. The owner's
requests arrive on a socket that is standard input, because sudo passes on no other descriptor. The
supervisor ends, and the engine with it, when the engine's main process or the owner does.
"""

from __future__ import annotations

import marshal
import os
import resource
import select
import signal
import socket
import threading
from contextlib import suppress

from ray_ckpt.errors import NotCapturable
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel, close_all
from ray_ckpt.sandbox.supervisor import dump_restore, ingress, linux, namespaces
from ray_ckpt.sandbox.supervisor.children import Children, descendants, signal_if_alive
from ray_ckpt.sandbox.supervisor.egress import Egress
from ray_ckpt.threads import Group

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ray_ckpt.node.process_settings import Limits, ProcessSettings
    from ray_ckpt.sandbox.supervisor.messages import (
        Config,
        PageBlob,
        ProcessTable,
        Renewal,
        RestorePlan,
    )
    from ray_ckpt.sandbox.supervisor.opens import Opened, Opens

# The engine's PIDs start in this range, above those of our own threads and of CRIU. The start is
# random because programs name files by their PID, and two engines must not choose the same name.
_FIRST_PIDS = range(10_000, 20_000)


class Supervisor:
    """The owner calls `set_up` first, then any of the methods from `wait_for_network` on."""

    config: Config

    def __init__(self) -> None:
        self.children = Children()
        self.main = 0  # the PID of the engine's main process
        self.ready = False
        self.egress: Egress | None = None
        self.ours: set[int] = set()  # the processes that are not the engine's, such as pasta
        self.opens: Opens | None = None
        self.kept_files: dict[str, int] = {}  # descriptors, by CRIU's name for each file
        self.queued_pages: tuple[list[int], list[PageBlob], float] | None = None
        self.early_fill = Group("ray-ckpt-fill")
        self.renewals: dict[int, list[Renewal]] = {}

    def set_up(self, config: Config, fds: Fds) -> tuple[list[str], Fds]:
        """Make the sandbox.

        Returns the shared folders of the host's /dev/shm, and the run folder.
        """
        self.config = config
        self.run_dir = config["run_dir"]
        shared = []
        self.owner, self.stdout, self.stderr, self.exit_pipe = map(os.dup, fds)
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        os.chdir("/")
        if os.getuid() != config["uid"]:
            # Drop the groups that sudo gave us. A restored process that had no groups would
            # otherwise inherit root's from CRIU.
            os.setgroups(config["groups"])
        if config["isolated"]:
            namespaces.require_capabilities()
            namespaces.become_pid_one()
            host_network = os.open("/proc/self/ns/net", os.O_RDONLY)
            shared = namespaces.isolate(self.run_dir, config["roots"], config["private_network"])
            namespaces.link_temporary(self.run_dir, config["temporary"], shared)
            os.chown(self.run_dir, config["uid"], config["gid"])
            os.chmod(self.run_dir, 0o700)
            if config["pasta"]:
                self.egress = Egress(
                    self.children, config["pasta"], host_network, config["host_ports"], self.run_dir
                )
        else:
            linux.adopt_orphans()
            os.mkdir(self.run_dir, 0o700)
        self.ready = True
        return shared, Fds([os.open(self.run_dir, os.O_RDONLY)])

    def supervise(self, channel: Channel) -> None:
        """Reap children until the engine or the owner ends. Another thread serves requests."""
        wake, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)  # the owner decides when the engine ends
        threading.Thread(target=self._serve, args=(channel, alarm), daemon=True).start()
        events = select.poll()
        events.register(wake, select.POLLIN)
        events.register(channel.socket, select.POLLRDHUP)
        events.register(self.owner, select.POLLIN)  # a pidfd; forks keep the socket open
        while True:
            self.children.reap()
            if self.main in self.children.statuses:
                os.write(self.exit_pipe, b"%d" % self.children.statuses[self.main])
                return
            if any(fd != wake for fd, _ in events.poll()):
                return
            os.read(wake, 4096)

    def clean_up(self) -> None:
        if self.ready and not self.config["isolated"]:
            self.children.end_all()
            _remove(self.run_dir)

    def _serve(self, channel: Channel, alarm: int) -> None:
        try:
            while True:
                calls.answer_next(channel, self)
                # wake `supervise`: a new main process may have ended already
                os.write(alarm, b"\0")
        except (EOFError, OSError):
            channel.socket.shutdown(socket.SHUT_RDWR)

    def wait_for_network(self) -> str | None:
        """Wait for a private network to reach the outside. Returns the reason if it cannot."""
        egress, self.egress = self.egress, None
        return egress.wait() if egress else None

    def watch_opens(self) -> None:
        from ray_ckpt.sandbox.supervisor.opens import Opens

        self.opens = Opens(descendants(1))

    def opened_files(self) -> list[Opened] | str:
        """Stop watching. Returns what the engine has opened, or why that is not known."""
        os.chmod(self.run_dir, 0o700)  # see `_admit_other_users`
        opens, self.opens = self.opens, None
        return opens.stop() if opens else []

    def spawn(self, argv: list[str], env: dict[str, str], cwd: str) -> int:
        """Start the engine's main process, with the owner's user and group. Returns its PID."""
        config = self.config
        settings = self.config["settings"]
        if config["isolated"]:
            self.ours = set(descendants(1))
            # A restored copy compares its own environment with this one.
            with open(f"{self.run_dir}/environment", "wb") as file:
                os.fchmod(file.fileno(), 0o600)
                os.fchown(file.fileno(), config["uid"], config["gid"])
                marshal.dump(env, file)
            if config["uid"] == 0:
                self._admit_other_users(env)
            _skip_pids()
            pid_reader, pid_writer = os.pipe()

        def prepare() -> None:
            if config["isolated"]:
                # Only a child can enter a new time namespace, so fork again. CRIU needs that
                # namespace to keep the monotonic clock from going back in a copy.
                linux.unshare(linux.NEWTIME)
                if engine := os.fork():
                    # Its PID cannot be predicted, because pasta may be starting processes too.
                    os.write(pid_writer, str(engine).encode())
                    os._exit(0)
                linux.refuse_io_uring_and_mptcp()
            else:
                linux.die_with_parent()
            os.setsid()
            os.umask(settings["umask"])
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            soft = settings["limits"][resource.RLIMIT_NOFILE][0]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, hard), hard))
            self._become_owner()
            os.chdir(cwd)

        pid = self.children.start(argv, env, (self.stdout, self.stderr), prepare)
        if config["isolated"]:
            if self.children.wait(pid, 60) != 0:
                raise OSError("cannot make a time namespace, which needs Linux 5.6 or later")
            pid = int(os.read(pid_reader, 16))
            os.close(pid_reader)
            os.close(pid_writer)
        self.main = pid
        return pid

    def _admit_other_users(self, env: dict[str, str]) -> None:
        """Prepare for processes that change to another user, as a server's workers often do.

        They need the temporary folder, and must be able to record their inputs. The run folder is
        open to them only while it is recorded, which ends before any client reaches the server.
        """
        if env.get("TMPDIR", "").startswith(f"{namespaces.SHM}/"):
            os.chmod(env["TMPDIR"], 0o1777)
        if self.opens:
            os.mknod(f"{self.run_dir}/inputs/log")
            modes = {"inputs/log": 0o666, "inputs": 0o777, "agents": 0o777, "": 0o711}
            for name, mode in modes.items():
                os.chmod(f"{self.run_dir}/{name}", mode)

    def send_signal(self, number: int) -> None:
        os.kill(self.main, number)

    def new_sockets(self, family: int, count: int) -> Fds:
        """Make sockets for the owner. They stay in this network, whoever connects them."""
        return Fds(socket.socket(family).detach() for _ in range(count))

    def add_remote_client_address(self) -> None:
        ingress.add_remote_client_address()

    def run_helper(self, argv: list[str], env: dict[str, str], stdin: Fds, timeout: float) -> None:
        """Run a program as the owner's user, and kill it after `timeout` seconds."""

        def prepare() -> None:
            os.dup2(stdin[0], 0)
            self._become_owner()

        pid = self.children.start(argv, env, (self.stdout, self.stderr), prepare)
        if self.children.wait(pid, timeout) is None:
            signal_if_alive(pid, signal.SIGKILL)
            self.children.wait(pid, 60)

    def _become_owner(self) -> None:
        """In a forked child, take the owner's user and group."""
        if os.getuid() != self.config["uid"]:
            os.setgid(self.config["gid"])
            os.setuid(self.config["uid"])

    def read_processes(self, skipped: list[int]) -> ProcessTable:
        from ray_ckpt.sandbox.supervisor import procfs

        return procfs.read_processes(self.main, self.ours.union(skipped))

    def read_limits(self) -> dict[int, Limits]:
        from ray_ckpt.node.process_settings import limits_of

        limits = {}
        for pid in (self.main, *descendants(self.main)):
            with suppress(FileNotFoundError, ProcessLookupError):  # it ended meanwhile
                limits[pid] = limits_of(pid)
        return limits

    def used_file_ranges(self) -> dict[bytes, list[tuple[int, int]]]:
        from ray_ckpt.sandbox.supervisor.used_pages import used_ranges

        return used_ranges((self.main, *descendants(self.main)))

    def keep_file(self, link: str, criu_id: str) -> bool:
        """Open a file of the engine for `kept_file`. Returns False if the engine has closed it."""
        from ray_ckpt.sandbox.supervisor import procfs

        try:
            fd = procfs.open_for_reading(link, criu_id)
        except OSError as error:
            raise NotCapturable(error.strerror) from None
        if fd is not None:
            self.kept_files[criu_id] = fd
        return fd is not None

    def kept_file(self, criu_id: str) -> Fds:
        return Fds([self.kept_files.pop(criu_id)])

    def close_kept_files(self) -> None:
        while self.kept_files:
            os.close(self.kept_files.popitem()[1])

    def can_open(self, files: Fds) -> bool:
        """Whether root can open these files, as CRIU does again. NFS with root_squash refuses."""
        return all(os.access(f"/proc/self/fd/{fd}", os.R_OK, effective_ids=True) for fd in files)

    def disconnect(self, pid: int, fd: int) -> None:
        copy = linux.borrow_fd(pid, fd)
        try:
            linux.disconnect(copy)
        finally:
            os.close(copy)

    def dump(self, argv: list[str], folder: Fds, timeout: float) -> tuple[int | None, str]:
        scratch = f"{self.run_dir}/scratch"
        owner = (self.config["uid"], self.config["gid"])
        return dump_restore.dump(self.children, argv, folder[0], scratch, owner, timeout)

    def restore(self, plan: RestorePlan, fds: Fds) -> tuple[int | None, str, bytes]:
        """Run CRIU. `fds` has a descriptor for each of plan["linked"], then plan["inherited"]."""
        images = f"{self.run_dir}/scratch/image"
        for name, fd in zip(plan["linked"], fds, strict=False):
            os.symlink(f"/proc/1/fd/{fd}", f"{images}/{name}")
        inherited = dict(zip(plan["inherited"], fds[len(plan["linked"]) :], strict=True))
        inherited |= dict(zip(plan["pipes"], (self.stdout, self.stderr), strict=True))
        folders = {
            name: os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            for name, path in plan["folders"].items()
        }
        argv = [*plan["argv"], "--images-dir", images]
        for name, fd in (inherited | folders).items():
            argv += ["--inherit-fd", f"fd[{fd}]:{name}"]
        try:
            passed = [*inherited.values(), *folders.values()]
            facts = plan["kernel_facts"]
            result = dump_restore.restore(self.children, argv, passed, facts, plan["timeout"])
        finally:
            close_all(list(folders.values()))
        if result[0] == 0 and self.queued_pages:
            self.early_fill.spawn(dump_restore.fill_and_close, *self.queued_pages)
        return result

    def fill_pages(self, fds: Fds, blobs: list[PageBlob], patience: float) -> None:
        self.early_fill.join()
        dump_restore.fill(fds, blobs, patience)

    def queue_pages(self, fds: Fds, blobs: list[PageBlob], patience: float) -> None:
        """Give `restore` these pages, so that it starts to write them as soon as CRIU is done."""
        self.queued_pages = list(map(os.dup, fds)), blobs, patience

    def prepare_processes(
        self,
        main: int,
        captured_with: ProcessSettings,
        limits: dict[int, Limits],
        renewals: list[Renewal],
    ) -> None:
        """Give the restored processes this launch's limits and priority, before they run."""
        self.early_fill.join()
        self.main = main
        for renewal in renewals:  # written later, once their process has all its pages
            self.renewals.setdefault(renewal[0], []).append(renewal)
        if captured_with != self.config["settings"]:
            from ray_ckpt.node import process_settings

            for pid in limits.keys() & descendants(os.getpid()):
                process_settings.change(pid, limits[pid], captured_with, self.config["settings"])
        _skip_pids()
        threading.Thread(target=_remove, args=(f"{self.run_dir}/scratch",)).start()

    def continue_processes(self, only: list[int]) -> None:
        """Renew the random generators of these processes and let them run. Empty means all."""
        for pid in only or list(self.renewals):
            dump_restore.renew(pid, self.renewals.pop(pid, []))
        for pid in only or reversed(descendants(os.getpid())):
            signal_if_alive(pid, signal.SIGCONT)  # pasta's first process may just have ended


def _skip_pids() -> None:
    """Move the namespace's PID counter to a random value."""
    pid = _FIRST_PIDS[int.from_bytes(os.urandom(4)) % len(_FIRST_PIDS)]
    with open("/proc/sys/kernel/ns_last_pid", "w") as last:
        last.write(str(pid))


def _remove(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    channel = Channel(socket.socket(fileno=0))
    supervisor = Supervisor()
    try:
        calls.answer_next(channel, supervisor)
        if supervisor.ready:
            supervisor.supervise(channel)
    finally:
        supervisor.clean_up()
        os._exit(0)

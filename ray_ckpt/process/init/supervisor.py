"""PID 1 of a sandbox, or the plain parent of an engine that has none.

It serves the owner's requests on standard input, which is all that sudo lets through. It ends,
and the engine with it, when the engine's main process ends or the owner goes away.
"""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
import threading

from ray_ckpt.channel import Channel, close_all
from ray_ckpt.process.init import imaging, linux, namespaces
from ray_ckpt.process.init.children import Children, descendants
from ray_ckpt.process.init.way_out import WayOut

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The engine's PIDs start here, so that those of our own threads and of CRIU never collide.
_FIRST_PID = 10_000


class Supervisor:
    def __init__(self, config: dict[str, Any], fds: list[int]) -> None:
        self.config, self.children = config, Children()
        self.owner, self.stdout, self.stderr, self.exit_pipe = fds
        self.main = 0
        self.way_out: WayOut | None = None
        self.ours: set[int] = set()
        self.run_dir: str = config["run_dir"]

    def set_up(self) -> tuple[dict[str, Any], list[int]]:
        config, shared = self.config, []
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        os.chdir("/")
        if os.getuid() != config["uid"]:
            # CRIU leaves its own groups, which sudo made root's, to a process that had none.
            os.setgroups(config["groups"])
        if config["isolated"]:
            namespaces.require_capabilities()
            namespaces.become_pid_one()
            host_network = os.open("/proc/self/ns/net", os.O_RDONLY)
            shared = namespaces.isolate(self.run_dir, config["roots"], config["private_network"])
            os.chown(self.run_dir, config["uid"], config["gid"])
            os.chmod(self.run_dir, 0o700)
            if config["pasta"]:
                self.way_out = WayOut(
                    self.children, config["pasta"], host_network, config["host_ports"], self.run_dir
                )
        else:
            linux.adopt_orphans()
            os.mkdir(self.run_dir, 0o700)
        return {"shared": shared}, [os.open(self.run_dir, os.O_RDONLY)]

    def supervise(self, channel: Channel) -> None:
        """Reap until it is time to end. Requests may block, so they get a thread of their own."""
        wake, alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)  # the owner decides when the engine ends
        threading.Thread(target=self._serve, args=(channel, alarm), daemon=True).start()
        events = select.poll()
        events.register(wake, select.POLLIN)
        events.register(channel.socket, select.POLLRDHUP)
        events.register(self.owner, select.POLLIN)  # the owner's forks keep the socket open
        while True:
            self.children.reap()
            if self.main in self.children.statuses:
                os.write(self.exit_pipe, b"%d" % self.children.statuses[self.main])
                return
            if any(fd != wake for fd, _ in events.poll()):
                return
            os.read(wake, 4096)

    def clean_up(self) -> None:
        if not self.config["isolated"]:
            self.children.end_all()
            _remove(self.run_dir)

    def _serve(self, channel: Channel, alarm: int) -> None:
        try:
            while True:
                (name, args), fds = channel.receive()
                out: list[int] = []
                reply: tuple[str | None, object]
                try:
                    reply = None, getattr(self, f"do_{name}")(fds, out, *args)
                except Exception as error:
                    reply = type(error).__name__, str(error)
                channel.send(reply, out)
                close_all(fds + out)
                os.write(alarm, b"\0")  # a new main process may have ended already
        except (EOFError, OSError):
            channel.socket.shutdown(socket.SHUT_RDWR)

    # Each request gets the descriptors that came with it, and a list for those to send back.

    def do_network(self, fds: list[int], out: list[int]) -> str | None:
        way_out, self.way_out = self.way_out, None
        return way_out.wait() if way_out else None

    def do_spawn(
        self, fds: list[int], out: list[int], argv: list[str], env: dict[str, str], cwd: str
    ) -> int:
        config = self.config
        if config["isolated"]:
            self.ours = set(descendants(1))
            with open("/proc/sys/kernel/ns_last_pid", "w") as last:
                last.write(str(_FIRST_PID - 2))  # one more for the process in between

        def prepare() -> None:
            if config["isolated"]:
                # Only children enter a new time namespace. With it CRIU keeps the clock monotonic.
                linux.unshare(linux.NEWTIME)
                if os.fork():
                    os._exit(0)
                linux.refuse_io_uring()
            else:
                linux.die_with_parent()
            os.setsid()
            os.umask(config["umask"])
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(config["open_files"], hard), hard))
            if os.getuid() != config["uid"]:
                os.setgid(config["gid"])
                os.setuid(config["uid"])
            os.chdir(cwd)

        pid = self.children.start(argv, env, (self.stdout, self.stderr), prepare)
        if config["isolated"]:
            if self.children.wait(pid, 60) != 0:
                raise OSError("cannot make a time namespace, which needs Linux 5.6 or later")
            pid = _FIRST_PID
        self.main = pid
        return pid

    def do_signal(self, fds: list[int], out: list[int], number: int) -> None:
        os.kill(self.main, number)

    def do_survey(self, fds: list[int], out: list[int]) -> dict[str, Any]:
        from ray_ckpt.process.init.survey import survey

        return survey(self.main, self.ours)

    def do_open(self, fds: list[int], out: list[int], link: str) -> None:
        out.append(os.open(link, os.O_RDONLY))

    def do_disconnect(self, fds: list[int], out: list[int], pid: int, fd: int) -> None:
        fds.append(linux.borrow_fd(pid, fd))
        linux.disconnect(fds[-1])

    def do_dump(
        self, fds: list[int], out: list[int], argv: list[str], timeout: float
    ) -> tuple[int | None, str]:
        scratch, owner = f"{self.run_dir}/scratch", (self.config["uid"], self.config["gid"])
        return imaging.dump(self.children, argv, fds[0], scratch, owner, timeout)

    def do_restore(
        self, fds: list[int], out: list[int], plan: dict[str, Any]
    ) -> tuple[int | None, str, bytes]:
        """`fds` are the large images, which CRIU reads in place, then the files to inherit."""
        images = f"{self.run_dir}/scratch/image"
        for name, fd in zip(plan["linked"], fds, strict=False):
            os.symlink(f"/proc/1/fd/{fd}", f"{images}/{name}")
        inherited = dict(zip(plan["inherited"], fds[len(plan["linked"]) :], strict=True))
        inherited |= dict(zip(plan["pipes"], (self.stdout, self.stderr), strict=True))
        for name, folder in plan["folders"].items():
            fds.append(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            inherited[name] = fds[-1]
        argv = [*plan["argv"], "--images-dir", images]
        for name, fd in inherited.items():
            argv += ["--inherit-fd", f"fd[{fd}]:{name}"]
        passed = list(inherited.values())
        return imaging.restore(self.children, argv, passed, plan["kernel"], plan["timeout"])

    def do_fill(self, fds: list[int], out: list[int], *plan: Any) -> None:
        imaging.fill(fds, *plan)

    def do_release(self, fds: list[int], out: list[int], main: int) -> None:
        self.main = main
        for pid in reversed(descendants(os.getpid())):
            os.kill(pid, signal.SIGCONT)
        threading.Thread(target=_remove, args=(f"{self.run_dir}/scratch",)).start()


def _remove(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    channel = Channel(socket.socket(fileno=0))
    supervisor = Supervisor(*channel.receive())
    try:
        try:
            facts, fds = supervisor.set_up()
        except OSError as error:
            channel.send((type(error).__name__, str(error)))
            return
        channel.send((None, facts), fds)
        close_all(fds)
        supervisor.supervise(channel)
    finally:
        supervisor.clean_up()
        os._exit(0)

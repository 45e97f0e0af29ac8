"""Connects a private network to the outside with pasta, a NAT program that runs in user space."""

import os
import stat

from ray_ckpt.node import libc
from ray_ckpt.sandbox.supervisor import linux, namespaces
from ray_ckpt.sandbox.supervisor.children import Children

# The addresses are fixed, so that a restored socket still has its own, and link-local, so that they
# cannot clash with a real host's.
ADDRESS, HOST, RESOLVER = "169.254.2.1", "169.254.2.2", "169.254.2.3"
# Every version of Debian's AppArmor profile lets pasta open a namespace here, and only here.
_NAMESPACE = "/run/user/0/netns/ray-ckpt"
_TUN = "/dev/net/tun"
_TUN_NUMBER = os.makedev(10, 200)
_NO_TUN = (
    f"this container may not use {_TUN}. Give it that device: with Docker, --device {_TUN}; "
    "in Kubernetes, through a device plugin."
)


class Egress:
    """Starts pasta without waiting for it, so that it comes up while the restore runs."""

    def __init__(
        self, children: Children, pasta: str, host_network: int, host_ports: list[int], run_dir: str
    ) -> None:
        self._children = children
        self._run_dir = run_dir
        self._log = libc.memfd_create("pasta")
        argv = [pasta, "--quiet", "--config-net", "--ipv4-only", "--runas", "0:0"]
        argv += ["--address", ADDRESS, "--netmask", "24", "--gateway", HOST]
        argv += ["--dns-forward", RESOLVER, "--no-netns-quit", "--netns", _NAMESPACE]
        for ports in ("--tcp-ports", "--udp-ports", "--udp-ns"):
            argv += [ports, "none"]
        argv += ["--tcp-ns", ",".join(map(str, host_ports)) or "none"]
        output = (self._log, self._log)
        self._pid = children.start(argv, {}, output, lambda: _prepare(host_network))

    def wait(self) -> str | None:
        """Wait for pasta, which daemonises when it is ready. Returns the reason if it failed."""
        status = self._children.wait(self._pid, 20)
        if status != 0:
            lines = os.pread(self._log, 4096, 0).decode(errors="replace").splitlines()
            said = "; ".join(it for it in lines if "syslog" not in it and "AVX2" not in it)
            if _NO_TUN in said:
                return _NO_TUN
            return (
                f"pasta failed ({said or 'no answer'}). Older versions need a default route; "
                "`ray-ckpt setup` fetches a new one."
            )
        self._forward_resolver()
        return None

    def _forward_resolver(self) -> None:
        """If the DNS server is on the host's loopback, as Docker's is, reach it through pasta."""
        try:
            with open("/etc/resolv.conf") as settings:
                lines = settings.readlines()
        except OSError:
            return
        servers = [line for line in lines if line.startswith("nameserver")]
        if servers and servers[0].split()[-1].startswith("127."):
            ours = f"{self._run_dir}/roots/resolv.conf"
            with open(ours, "w") as settings:
                settings.writelines(line for line in lines if line not in servers)
                settings.write(f"\nnameserver {RESOLVER}\n")
            os.chmod(ours, 0o644)
            linux.mount(ours, "/etc/resolv.conf", flags=linux.BIND)


def _prepare(host_network: int) -> None:
    """Runs in pasta's process before it starts. No other process sees the mounts made here."""
    linux.unshare(linux.NEWNS)
    linux.mount("", "/", flags=linux.RECURSIVE | linux.SLAVE)
    # pasta drops the right to look into /proc/1, so mount the network namespace at another path.
    _mount_empty("/run/user")
    os.makedirs(os.path.dirname(_NAMESPACE))
    os.mknod(_NAMESPACE)
    linux.mount("/proc/1/ns/net", _NAMESPACE, flags=linux.BIND)
    try:
        if not os.path.exists(_TUN):  # container runtimes may allow the device without making it
            _mount_empty("/dev/net")
            os.mknod(_TUN, stat.S_IFCHR | 0o600, _TUN_NUMBER)
        os.close(os.open(_TUN, os.O_RDWR))
    except OSError:
        raise OSError(_NO_TUN) from None
    linux.setns(host_network)


def _mount_empty(folder: str) -> None:
    if not os.path.isdir(folder):
        namespaces.make_writable(os.path.dirname(folder))
        os.mkdir(folder)
    linux.mount("tmpfs", folder, "tmpfs", linux.NOSUID, "mode=755")

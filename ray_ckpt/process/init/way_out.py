"""Connects a private network to the outside through pasta, which needs no change to the host."""

import os

from ray_ckpt.process.init import linux
from ray_ckpt.process.init.children import Children

# Fixed, so that a restored socket finds its address, and link-local, so that they hide no host.
ADDRESS, HOST, RESOLVER = "169.254.2.1", "169.254.2.2", "169.254.2.3"
_NAMESPACE = "/dev/shm/.ray-ckpt-network"


class WayOut:
    """Starts pasta at once, so that it comes up beside the restore."""

    def __init__(
        self, children: Children, pasta: str, host_network: int, host_ports: list[int], run_dir: str
    ) -> None:
        self._children, self._run_dir = children, run_dir
        self._log = os.memfd_create("pasta")
        # pasta gives up the right to look into /proc/1 before it opens the namespace.
        os.mknod(_NAMESPACE)
        linux.mount("/proc/1/ns/net", _NAMESPACE, flags=linux.BIND)
        argv = [pasta, "--quiet", "--config-net", "--ipv4-only", "--runas", "0:0"]
        argv += ["--address", ADDRESS, "--netmask", "24", "--gateway", HOST]
        argv += ["--dns-forward", RESOLVER, "--no-netns-quit", "--netns", _NAMESPACE]
        for ports in ("--tcp-ports", "--udp-ports", "--udp-ns"):
            argv += [ports, "none"]
        argv += ["--tcp-ns", ",".join(map(str, host_ports)) or "none"]
        output = (self._log, self._log)
        self._pid = children.start(argv, {}, output, lambda: linux.setns(host_network))

    def wait(self) -> str | None:
        """Why there is no way out, if so. pasta goes into the background once it is ready."""
        status = self._children.wait(self._pid, 20)
        linux.unmount(_NAMESPACE)
        os.unlink(_NAMESPACE)
        if status != 0:
            lines = os.pread(self._log, 4096, 0).decode(errors="replace").splitlines()
            said = "; ".join(line for line in lines if "syslog" not in line)
            return (
                f"pasta failed ({said or 'no answer'}). It needs /dev/net/tun and a default route."
            )
        self._forward_resolver()
        return None

    def _forward_resolver(self) -> None:
        """A resolver on the host's loopback (systemd's, Docker's) needs another address."""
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

"""Starts a launcher as in another Kubernetes pod than the one that took the snapshot."""

from contextlib import closing, contextmanager

from tests.support.servers import MODEL, Launched

_COMPILE_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")


def pod_variables(name, subnet, services):
    """What the kubelet sets in a pod whose namespace has these Services."""
    variables = {"HOSTNAME": name, "POD_NAME": name}
    for number, service in enumerate(["KUBERNETES", *services], 1):
        host = f"127.96.{subnet}.{number}"
        variables |= {
            f"{service}_SERVICE_HOST": host,
            f"{service}_SERVICE_PORT": "443",
            f"{service}_SERVICE_PORT_HTTPS": "443",
            f"{service}_PORT": f"tcp://{host}:443",
            f"{service}_PORT_443_TCP": f"tcp://{host}:443",
            f"{service}_PORT_443_TCP_ADDR": host,
            f"{service}_PORT_443_TCP_PORT": "443",
            f"{service}_PORT_443_TCP_PROTO": "tcp",
        }
    return variables


FIRST_POD = pod_variables("model-7d4b9-x2k8p", 0, ["FOO", "RETIRED"])


@contextmanager
def second_pod(program, flags, capture, folder):
    """Yields the ready server. It must ask the hub once, and download nothing."""
    name = "model-7d4b9-m5q7z"
    env = {key: value for key, value in capture.env.items() if key not in FIRST_POD}
    env |= pod_variables(name, 1, ["FOO", "VLLM", "SGLANG"])
    empty = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "RAY_CKPT_CACHE_DIR", *_COMPILE_CACHES)
    env |= {variable: str(folder / variable) for variable in empty}
    env["HF_TOKEN"] = capture.hub.token
    rename = 'echo "$0" > /proc/sys/kernel/hostname && exec "$@"'
    renamed = ["unshare", "--uts", "sh", "-c", rename, name]
    asked_before = len(capture.hub.requests)

    with closing(Launched(program, flags, env, folder, renamed)) as server:
        yield server.ready()
        assert "origin=restored" in server.log
    assert capture.hub.requests[asked_before:] == [f"/api/models/{MODEL}/revision/main"]
    assert not list(folder.rglob("models--*"))

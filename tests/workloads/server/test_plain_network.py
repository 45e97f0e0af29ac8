"""Behind the gateway, the plain server downloads what it would on its own."""

import shutil
from contextlib import closing

from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.server import proxied
from tests.sglang.servers import UNHOOKABLE
from tests.support.gateway import Gateway
from tests.support.hub import Hub

ASKS_THE_HUB = """
import urllib.request
token = {"Authorization": "Bearer " + os.environ["HF_TOKEN"]}
url = os.environ["HF_ENDPOINT"] + "/api/models/a/b"
urllib.request.urlopen(urllib.request.Request(url, None, token))
"""


def test_it_gets_its_turn_and_reaches_a_hub_on_loopback(tmp_path):
    site = shutil.copytree(UNHOOKABLE, tmp_path / "site")
    (site / "sglang/srt/plugins.py").write_text(
        "import os\ndef load_plugins():\n    if 'SGLANG_FAST_LAUNCH' in os.environ: os._exit(7)\n"
    )
    with (site / "sglang/cli/main.py").open("a") as main:
        main.write(ASKS_THE_HUB)
    with closing(Hub("a/b", site)) as hub:
        env = {"PYTHONPATH": str(site), "HF_ENDPOINT": hub.url, "HF_TOKEN": hub.token}
        models = {"m": {"sglang": "--model-path .", "env": env}}
        with Gateway(tmp_path, {"models": models}) as gateway:
            assert gateway.http.get("/models/m/about").json()["path"] == "/about"
        assert hub.requests == ["/api/models/a/b"]


def test_proxies_and_mirrors_on_loopback_are_forwarded():
    env = {
        "HF_ENDPOINT": "http://localhost:8081/hub",
        "https_proxy": "http://user:secret@127.0.0.1:3128",
        "HTTP_PROXY": "http://proxy.example:3129",
        "OTHER": "http://127.0.0.1:9",
    }
    launch = Launch(argv=[], env=env, cwd="/", sys_path=[])
    assert proxied.with_host_ports(launch).host_ports == [3128, 8081]

import json
import subprocess

import pytest

from ray_ckpt.errors import ConfigError
from tests.sglang.servers import BIN

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


@pytest.mark.long
def test_the_deployment_scales_from_the_launchers_snapshot(capture, cold, tmp_path):
    flags = [*capture.flags, "--snapshot-mode=require", "--api-key=serve-key"]
    done = subprocess.run(
        [BIN / "python", "-P", "-m", "tests.sglang.under_serve", tmp_path, *flags],
        env=capture.env,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    seen = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))

    assert list(map(tuple, seen["tokens"])) == cold.tokens
    assert (seen["wrong key"], seen["first chunk"]) == (401, None)
    assert 0 < seen["tokens decoded"] < 1500, "the abandoned request for 2000 was not aborted"
    assert seen["replicas at first"] == 1
    one, two = seen["replicas"]
    for replica in (one, two):
        assert replica["snapshot"]["origin"] == "restored"
        assert replica["snapshot"]["key"] == capture.first.info["snapshot"]["key"]
    assert one["random_seed"] != two["random_seed"]
    # A version that cannot be hooked serves too.
    assert seen["plain"] == "/a%20b?x=1&x=2"


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ({}, "must be a list"),
        ({"flags": "--model-path m"}, "must be a list"),
        ({"flags": ["--enable-metrics", True]}, "quote JSON, true and false"),
        ({"flags": ["m"], "stor": "s3://b"}, "no setting stor. Did you mean store"),
        ({"flags": ["m", "--snapshot-mode=create"]}, "never serves"),
        ({"flags": ["m", "--ssl-keyfile=k"]}, "TLS is the proxy's"),
    ],
)
def test_wrong_arguments_fail_when_the_application_is_built(args, said):
    from sglang_ext.serve import build

    with pytest.raises(ConfigError, match=said):
        build(args)


def test_the_deployment_asks_for_the_gpus_that_the_flags_need():
    from sglang_ext.serve import SGLang, build

    def gpus(application):
        return application._bound_deployment.ray_actor_options["num_gpus"]

    flags = ["/m", "--tp-size=4"]
    assert gpus(build({"flags": flags})) == 4
    assert gpus(SGLang.options(num_replicas=2).bind(flags, mode="off")) == 4
    assert gpus(SGLang.options(ray_actor_options={"num_gpus": 0}).bind(flags)) == 0
    assert gpus(SGLang.bind(["/m", "--config", "only-on-the-replica.yaml"])) == 1

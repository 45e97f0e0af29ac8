"""under_serve.py FOLDER FLAGS...: deploys the example YAML on a CPU, in SGLang's environment.

Prints what it saw as JSON.
"""

import json
import os
import sys
import threading
import urllib.request
from pathlib import Path

import openai
import yaml
from ray import serve
from ray.serve.schema import ServeApplicationSchema

from sglang_ext.serve import SGLang, build
from tests.sglang.servers import UNHOOKABLE
from tests.support.ray_cluster import cluster, deploy
from tests.support.servers import MODEL, PATIENCE, PROJECT, greedy
from tests.support.waiting import eventually


def get(url):
    request = urllib.request.Request(url, headers={"Authorization": "Bearer serve-key"})
    with urllib.request.urlopen(request, timeout=PATIENCE) as response:
        return json.load(response)


def tokens_decoded(url):
    """By the scheduler's count, which includes requests that nobody waits for."""
    with urllib.request.urlopen(f"{url}/metrics", timeout=PATIENCE) as response:
        lines = response.read().decode().splitlines()
    counts = (line for line in lines if line.startswith("sglang:realtime_tokens_total{"))
    return sum(float(line.split()[-1]) for line in counts if 'mode="decode"' in line)


def example(flags):
    """The example's application, with the changes that the docs give for a CPU."""
    (config,) = yaml.safe_load((PROJECT / "examples/sglang_serve.yaml").read_text())["applications"]
    ServeApplicationSchema.model_validate(config)
    assert config["import_path"] == f"{build.__module__}:{build.__name__}"
    build(config["args"])
    (options,) = config["deployments"]
    options["ray_actor_options"]["num_gpus"] = 0
    options["autoscaling_config"]["target_ongoing_requests"] = 1
    return SGLang.options(**options).bind(flags)


def running(name):
    states = serve.status().applications[name].deployments["SGLang"].replica_states
    return states.get("RUNNING", 0)


def scale_up(client, url):
    """Keep the first replica busy until both have answered."""
    done, infos = threading.Event(), {}

    def load():
        while not done.is_set():
            client.completions.create(model=MODEL, prompt="Count:", max_tokens=8)

    def both_answered():
        info = get(f"{url}/server_info")
        infos[info["port"]] = {name: info[name] for name in ("snapshot", "random_seed")}
        return len(infos) == 2

    threads = [threading.Thread(target=load) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: running("llm") == 2, PATIENCE)
        eventually(both_answered, PATIENCE)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    return list(infos.values())


def main():
    folder, flags, seen = Path(sys.argv[1]), sys.argv[2:], {}
    env = {name: os.environ[name] for name in ("RAY_CKPT_STORE", "RAY_CKPT_CACHE_DIR")}
    path = os.environ["PYTHONPATH"]
    on_unhookable = {
        "num_gpus": 0,
        "runtime_env": {"env_vars": {"PYTHONPATH": f"{UNHOOKABLE}:{path}"}},
    }
    with cluster(folder, env={**env, "PYTHONPATH": path}) as ray:
        plain = SGLang.options(ray_actor_options=on_unhookable).bind(["--model-path=/any"])
        deploy(
            serve.RunTarget(example(flags), name="llm", route_prefix="/llm"),
            serve.RunTarget(plain, name="plain", route_prefix="/plain"),
        )
        seen["plain"] = get(f"{ray.url}/plain/a%20b?x=1&x=2")["path"]
        seen["replicas at first"] = running("llm")
        url = f"{ray.url}/llm"
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="serve-key", max_retries=0)
        seen["tokens"] = greedy(client)
        try:
            client.with_options(api_key="wrong").models.list()
        except openai.APIStatusError as error:
            seen["wrong key"] = error.status_code

        # An unfinished first chunk shows streaming, and the count of decoded tokens the abort.
        endless = {"max_tokens": 2000, "stream": True, "extra_body": {"ignore_eos": True}}
        with client.completions.create(model=MODEL, prompt="1, 2,", **endless) as stream:
            seen["first chunk"] = next(stream).choices[0].finish_reason
        eventually(lambda: not get(f"{url}/v1/loads")["loads"][0]["num_running_reqs"], 60)
        seen["tokens decoded"] = tokens_decoded(url)

        seen["replicas"] = scale_up(client, url)
    print(json.dumps(seen))


if __name__ == "__main__":
    main()

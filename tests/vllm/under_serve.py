"""under_serve.py WHAT FOLDER ARGUMENT...: deploys an example on a CPU, in vLLM's environment.

Prints what it saw as JSON.
"""

import json
import os
import sys
import urllib.request

import openai
import yaml
from ray import serve

from tests.support.ray_cluster import cluster, deploy
from tests.support.servers import PATIENCE, PROJECT, greedy

ON_CPU = {"ray_actor_options": {"num_gpus": 0}}


def server(ray, *flags):
    from vllm_ext.serve import VLLM, build

    (config,) = yaml.safe_load((PROJECT / "examples/vllm_serve.yaml").read_text())["applications"]
    assert config["import_path"] == f"{build.__module__}:{build.__name__}"
    build(config["args"])
    app = VLLM.options(**config["deployments"][0] | ON_CPU).bind(flags)
    deploy(serve.RunTarget(app, name="llm", route_prefix="/llm"))
    with urllib.request.urlopen(f"{ray.url}/llm/v1/snapshot", timeout=PATIENCE) as answer:
        info = json.load(answer)
    return {
        "info": info,
        "tokens": greedy(openai.OpenAI(base_url=f"{ray.url}/llm/v1", api_key="x")),
    }


def own_class(ray, model):
    from examples.vllm_llm import Completions

    options = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 1 << 27}
    seen = []
    for name in ("first", "second"):
        app = Completions.options(**ON_CPU).bind(model, **options)
        (handle,) = deploy(serve.RunTarget(app, name=name, route_prefix=f"/{name}"))
        body = b'{"prompt": "Random words:", "max_tokens": 24}'
        with urllib.request.urlopen(f"{ray.url}/{name}", body, PATIENCE) as answer:
            sampled = answer.read().decode()
        text = handle.generate.remote("Hello", temperature=0, max_tokens=8).result()
        seen.append({"origin": handle.origin.remote().result(), "text": text, "sampled": sampled})
    return seen


if __name__ == "__main__":
    what, folder, *arguments = sys.argv[1:]
    names = ("RAY_CKPT_STORE", "RAY_CKPT_CACHE_DIR")
    with cluster(folder, env={name: os.environ[name] for name in names}) as ray:
        print("SEEN", json.dumps({"server": server, "class": own_class}[what](ray, *arguments)))

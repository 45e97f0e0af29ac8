"""under_serve.py WHAT KIND MODEL: runs a function of this file in the server's environment.

It writes what it saw as JSON, to a file beside the working folder.
"""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

from ray import serve

from tests.ray_llm import configs, requests
from tests.support.ray_cluster import cluster, deploy
from tests.support.servers import PATIENCE, PROJECT
from tests.support.waiting import eventually

# The series that count prompt tokens and generated tokens.
COUNTERS = {
    "vllm": ("ray_vllm_prompt_tokens_total{", "ray_vllm_generation_tokens_total{"),
    "sglang": ("ray_sglang_prompt_tokens_total{", 'ray_sglang_realtime_tokens_total{.*"decode"'),
}


def run(*llm_configs):
    # This sets variables, which a cluster that `ray start` has started would not inherit.
    from ray.serve.llm import build_openai_app

    ingress = {"autoscaling_config": {"min_replicas": 1}}
    app = build_openai_app({"llm_configs": list(llm_configs), "ingress_deployment_config": ingress})
    deploy(serve.RunTarget(app, name="llm"))


def status(model_id):
    """The rows of `ray-ckpt status` for the running replicas of one model."""
    command = [Path(sys.executable).with_name("ray-ckpt"), "status", "--json"]
    rows = json.loads(subprocess.check_output(command))
    return [it for it in rows if it["deployment"].endswith(model_id) and it["state"] == "RUNNING"]


def replicas(model_id):
    deployments = serve.status().applications["llm"].deployments
    (states,) = (it.replica_states for name, it in deployments.items() if name.endswith(model_id))
    return {state: count for state, count in states.items() if count}


def series(ray, pattern):
    return [line for line in ray.metrics() if re.match(pattern, line)]


def abandon_a_request(ray, kind):
    """Returns how many tokens the model then generated, and the names and labels of its metrics."""
    long = {"max_tokens": requests.ABANDONED_TOKENS, "stream": True}
    with requests.open_request(ray.url, requests.COMPLETIONS, requests.PROMPT | long) as response:
        first = response.readline()
        assert first.startswith(b"data:"), first
    last = requests.PROMPT | {"prompt": "a" * 500}
    assert requests.answer(ray.url, requests.COMPLETIONS, last)[0] == 200

    def count(pattern):
        return sum(float(line.split()[-1]) for line in series(ray, pattern))

    prompt, generated = COUNTERS[kind]
    eventually(lambda: count(prompt) >= 500 and count(generated), PATIENCE)
    eventually(lambda: count(f"ray_{kind}_e2e_request_latency_seconds_count"), PATIENCE)
    lines = series(ray, f"ray_{kind}_")
    labels = {line.partition("{")[0]: sorted(re.findall(r'(\w+)="', line)) for line in lines}
    return {"prompt tokens": count(prompt), "generated": count(generated), "metrics": labels}


def pause_and_resume():
    """Calls the methods that control the engine. Returns whether it was paused after each."""
    (name,) = (it for it in serve.status().applications["llm"].deployments if it.endswith("chat"))
    handle = serve.get_deployment_handle(name, "llm")
    paused = []
    for method in (handle.pause, handle.resume, handle.reset_prefix_cache):
        method.remote().result()
        paused.append(handle.is_paused.remote().result())
    return paused


def observe(ray, kind):
    asked = requests.SERVED | requests.REFUSED | requests.EITHER
    if kind == "vllm":
        served, refused = requests.only_for_vllm(os.environ["ADAPTER"])
        asked |= served | refused
    seen = abandon_a_request(ray, kind) | {"paused": pause_and_resume()}
    return seen | {"answers": {name: requests.answer(ray.url, *it) for name, it in asked.items()}}


@contextmanager
def traffic(ray, request, clients, pause=0):
    """Sends one request again and again. Yields the growing list of the answers."""
    done = threading.Event()
    answers = []

    def send():
        while not done.wait(pause):
            answers.append(requests.answer(ray.url, *request))

    threads = [threading.Thread(target=send) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        done.set()
        for thread in threads:
            thread.join()


def both_models(kind, model):
    _, chat = configs.example(kind, model, **configs.FOR_CHAT[kind])
    _, embed = configs.example(kind, model, **configs.FOR_EMBEDDINGS[kind])
    embed["model_loading_config"]["model_id"] = "embed"
    if kind == "vllm":
        chat["lora_config"] = {"dynamic_lora_loading_path": "s3://tests/adapters"}
    return chat, embed


def ours(ray, kind, model):
    chat, embed = both_models(kind, model)
    for config in (chat, embed):
        config["experimental_configs"] = {"ray_ckpt": {"mode": "require"}}
    policy = "ray_ckpt.serve.autoscaling:RestoreAwarePolicy"
    chat["deployment_config"]["autoscaling_config"] |= {
        "target_ongoing_requests": 4,
        "downscale_delay_s": 0,
        "policy": {"policy_function": policy, "policy_kwargs": {"wait_cost": 0.01}},
    }
    run(chat, embed)
    seen = {"at first": replicas("chat")}
    # These requests generate nothing, and keep the first replica from being stopped as idle.
    with traffic(ray, requests.EITHER["detokenize"], clients=1, pause=0.25):
        seen |= observe(ray, kind)
    with traffic(ray, requests.SERVED["a completion"], clients=12) as answers:
        eventually(lambda: replicas("chat") == {"RUNNING": 2}, PATIENCE)
        enough = len(answers) + 48
        eventually(lambda: len(answers) >= enough, PATIENCE)
        seen |= {"replicas": status("chat"), "under load": answers}
    seen["embedding replicas"] = status("embed")
    eventually(lambda: not replicas("chat"), PATIENCE)
    return seen | {"at last": replicas("chat")}


def rays(ray, kind, model):
    run(*(configs.with_rays_class(kind, config) for config in both_models(kind, model)))
    return observe(ray, kind)


def example(ray, kind, model):
    """Runs the Python examples, with the settings of the chat model that has a snapshot."""
    chat, _ = both_models(kind, model)
    settings = f"engine_kwargs={chat['engine_kwargs']}, accelerator_config={{'kind': 'cpu'}}"
    code = (PROJECT / "examples/ray_llm.py").read_text()
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model)
    exec(re.sub("engine_kwargs={.*}", settings, code), names := {})
    deploy(serve.RunTarget(names["app"], name="llm"))
    seen = {"answer": requests.answer(ray.url, *requests.SERVED["chat"]), "status": status("chat")}
    exec((PROJECT / "examples/ray_llm_batch.py").read_text(), batch := {"__name__": "batch"})
    return seen | {"rows": batch["complete"]([requests.PROMPT["prompt"]] * 3)}


def declined(ray, kind, model):
    """The node's environment rules out a snapshot, which only the replica can find out."""
    chat, _ = both_models(kind, model)
    chat.pop("lora_config", None)
    run(chat)
    answer = requests.answer(ray.url, *requests.SERVED["chat"])
    (row,) = status("chat")
    return {"answer": answer, "status": row, "log": ray.replica_log(row["replica"])}


if __name__ == "__main__":
    what, kind, model = sys.argv[1:]
    env = {name: os.environ[name] for name in ("RAY_CKPT_STORE", "RAY_CKPT_CACHE_DIR")}
    # Ray's SGLang class always reserves a GPU. To Ray, that is only a number.
    gpus = 3 if kind == "sglang" else 0
    with cluster(Path.cwd(), env=env, num_gpus=gpus, log_to_driver=True) as ray:
        os.environ["RAY_ADDRESS"] = sys.modules["ray"].get_runtime_context().gcs_address
        seen = {it.__name__: it for it in (ours, rays, example, declined)}[what](ray, kind, model)
        Path.cwd().with_suffix(f".{what}.json").write_text(json.dumps(seen))

"""The examples and the documentation's code, as users run them."""

import importlib
import json
import subprocess
import sys

import httpx
import numpy
import pytest
from ray import serve

from ray_ckpt.serve.shell import PUBLISHED
from tests.support import ray_cluster
from tests.support.manual import blocks, opening_example


def run(*argv):
    done = subprocess.run([sys.executable, *argv], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_engine_page(tmp_path):
    (tmp_path / "page.py").write_text(opening_example("docs/engine.md"))
    assert run(tmp_path / "page.py").splitlines()[0] == "captured 144"
    assert run(tmp_path / "page.py").splitlines()[0] == "restored 144"


def test_the_serve_pages_command_is_an_application():
    namespace = {}
    exec(blocks("docs/ray-serve.md", "python")[1], namespace)
    assert isinstance(namespace["llama"], serve.Application)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_scaling_up_and_down_with_a_killed_engine_loses_only_its_requests():
    benchmark = ["-m", "benchmarks", "serve_overhead"]
    scaling = json.loads(run(*benchmark, "--calls", "5", "--seconds", "0.1"))["scaling"]
    assert scaling["origins"] == ["restored"] * 4
    assert scaling["lost_outside_the_kill"] == 0
    assert scaling["lost"] <= scaling["in_flight_at_most"] < scaling["answered"]


@pytest.mark.slow
@pytest.mark.timeout(900)
class TestUnderServe:
    @pytest.fixture
    def url(self, cluster):
        return cluster.url

    @staticmethod
    def deploy(*names):
        apps = {name: importlib.import_module(f"examples.{name}").app for name in names}
        return ray_cluster.deploy(*(serve.RunTarget(app, n, f"/{n}") for n, app in apps.items()))

    def test_the_serve_page_in_a_scripts_main(self, url):
        namespace = {"__name__": "__main__"}
        exec(opening_example("docs/ray-serve.md"), namespace)
        for name, origin in [("one", "captured"), ("two", "restored")]:
            ray_cluster.deploy(serve.RunTarget(namespace["app"], name, f"/{name}"))
            reply = httpx.get(f"{url}/{name}?n=12", timeout=120).json()
            assert reply == {"square": 144, "origin": origin}
            serve.delete(name, _blocking=False)

    @pytest.mark.long
    def test_the_models(self, url):
        def post(path, **body):
            return httpx.post(f"{url}/{path}", json=body, timeout=300).raise_for_status()

        for handle in self.deploy("embeddings", "pipeline"):
            info = getattr(handle, PUBLISHED).remote().result()
            assert info["origin"] == "captured", info["reason"]
        texts = ("A cat", "A kitten", "Tax law")
        cat, kitten, law = (numpy.array(post("embeddings/embed", text=t).json()) for t in texts)
        assert cat @ kitten > 0.5 > cat @ law
        reply = post("pipeline", question="How tall is the tower?").json()
        assert "330" in reply["passage"]

        (chat,) = self.deploy("llm")
        assert chat.origin.remote().result() == "restored"
        prompt = f"{reply['passage']}\nHow tall is the tower?"
        assert post("llm", prompt=prompt, max_tokens=16).text == reply["answer"] != ""


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("cluster")
class TestWithoutServe:
    def test_the_actors(self, capsys):
        importlib.import_module("examples.actors").main()
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        kitten, law = (line for line in lines if line[:1] in (["captured"], ["restored"]))
        assert {kitten[0], law[0]} == {"captured", "restored"}
        assert float(kitten[1]) > 0.5 > float(law[1])

    def test_the_batch_job(self, capsys, cluster):
        importlib.import_module("examples.batch_embeddings").main()
        assert "256 embeddings of 384 numbers" in capsys.readouterr().out
        logs = "".join(path.read_text() for path in cluster.logs.glob("worker-*.err"))
        assert "Embed was restored" in logs


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_benchmark_of_ray_data_runs():
    small = ["--work", "double", "--mib", "1", "--batches", "3", "--repeats", "1"]
    assert json.loads(run("-m", "benchmarks", "ray_data", *small))["double"]["median_ratio"] > 0

"""Common servers are captured and restored with their default flags."""

import os
import re
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from websockets.sync.client import connect

from tests.conftest import TOOLS
from tests.workloads.command.launches import HERE, Launch, finish

pytestmark = pytest.mark.long

BIN = TOOLS / "web-servers/bin"
ANYWHERE = "--listen=127.0.0.1:0"
QUIET_ON_LOOPBACK = {
    "BENTOML_DO_NOT_TRACK": "True",
    "BENTOML_HOST": "127.0.0.1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "STREAMLIT_BROWSER_GATHER_USAGE_STATS": "false",
    "STREAMLIT_SERVER_ADDRESS": "127.0.0.1",
}
# An answer has the time at which the model was loaded, its data, and a new random number.
ANSWER = re.compile(r"(\d{19}) (one|two) (0\.\d+)")
SOURCES = {
    "model.py": """
import random, time
LOADED, DATA = time.time_ns(), open("data.txt").read()
def answer():
    return f"{LOADED} {DATA} {random.random():.15f}"
""",
    "wsgi.py": """
import flask, model
app = flask.Flask(__name__)
app.get("/")(model.answer)
""",
    "asgi.py": """
import fastapi, model
app = fastapi.FastAPI()
app.get("/")(model.answer)
""",
    "with_gradio.py": """
import gradio, model
gradio.Interface(model.answer, None, "text", api_name="predict").launch()
""",
    "with_litserve.py": """
import litserve, model
class Api(litserve.LitAPI):
    def predict(self, request):
        return model.answer()
if __name__ == "__main__":
    litserve.LitServer(Api()).run(host="127.0.0.1")
""",
    "with_streamlit.py": """
import model, streamlit
streamlit.text(model.answer())
""",
    "service.py": """
import bentoml, model
@bentoml.service
class Model:
    @bentoml.api
    def predict(self) -> str:
        return model.answer()
""",
}


def get(url):
    return httpx.get(url).text


def post(url):
    return httpx.post(f"{url}/predict", json={}).text


def ask_gradio(url):
    url += "/gradio_api/call/predict"
    return get(f"{url}/{httpx.post(url, json={'data': []}).json()['event_id']}")


def ask_streamlit(url):
    with connect(f"ws{url[4:]}/_stcore/stream") as session:
        session.send(b"\x5a\x00")  # the message with which a browser runs the script
        return next(filter(ANSWER.search, (it.decode("latin-1") for it in session)))


SERVERS = {
    "gunicorn wsgi:app": (8000, "/", get),
    "gunicorn --workers 2 --worker-class uvicorn_worker.UvicornWorker asgi:app": (8000, "/", get),
    "uvicorn --workers 2 asgi:app": (8000, "/", get),
    "hypercorn asgi:app": (8000, "/", get),
    "granian --interface asgi asgi:app": (8000, "/", get),
    "waitress-serve --host 127.0.0.1 wsgi:app": (8080, "/", get),
    "flask run": (5000, "/", get),
    "python with_gradio.py": (7860, "/", ask_gradio),
    "python with_litserve.py": (8000, "/health", post),
    "streamlit run with_streamlit.py --server.scriptHealthCheckEnabled true": (
        8501,
        "/_stcore/script-health-check",
        ask_streamlit,
    ),
    "bentoml serve": (3000, "/readyz", post),
}


@pytest.fixture
def launch_words(project, monkeypatch, tmp_path):
    if not BIN.exists():
        pytest.skip("needs the servers that `make test-long` installs")
    for name, text in SOURCES.items():
        (project / name).write_text(text)
    (tmp_path / "home").mkdir()
    for name, value in (QUIET_ON_LOOPBACK | {"HOME": str(tmp_path / "home")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")  # or each start would compile these libraries

    def words(command):
        port, ready, _ = SERVERS[command]
        program, *arguments = command.split()
        return [ANYWHERE, "--port", port, f"--ready={ready}", "--", BIN / program, *arguments]

    return words


@pytest.mark.parametrize("command", SERVERS)
def test_a_python_server_is_restored_side_by_side(command, launch_words, project):
    for seed in BIN.parent.glob("lib/*/site-packages/gradio/hash_seed.txt"):
        seed.unlink()  # Gradio writes it at its first start
    words = launch_words(command)
    with Launch(*words) as first:
        assert first.origin == "captured"
        captured = time.time_ns()
        with Launch("--mode=require", *words) as copy:
            answers = [ANSWER.search(SERVERS[command][2](it.url)) for it in (first, copy)]
            assert [it[2] for it in answers] == ["one", "one"]
            assert answers[0][3] != answers[1][3]
            assert int(answers[1][1]) < captured
            copy.process.terminate()
            assert copy.process.wait(60) in (0, -15)
    (project / "data.txt").write_text("two")
    status, log = finish("--mode=require", *words)
    assert (status, "data.txt changed" in log) == (1, True)


def test_gunicorn_s_control_socket_leads_to_the_latest_copy(launch_words):
    def workers():
        command = [BIN / "gunicornc", "--command", "show workers"]
        return subprocess.run(command, capture_output=True, check=True).stdout

    words = launch_words("gunicorn wsgi:app")
    assert finish("--mode=create", *words)[0] == 0
    shutil.rmtree(folder := Path.home() / ".gunicorn")  # as on a new node
    with ExitStack() as stack:
        at_once = [Launch("--mode=require", *words) for _ in range(3)]
        for copy in at_once:
            stack.push(copy)
        for copy in at_once:
            assert ANSWER.search(get(copy.__enter__().url))
        assert b"PID" in workers()
        Path("data.txt").write_text("two")
        assert finish("--mode=require", *words)[0] == 1
        assert b"PID" in workers()  # a snapshot that is not used takes nothing
    assert (os.listdir(folder.parent), os.listdir(folder)) == ([".gunicorn"], ["gunicorn.ctl"])


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_java_is_restored_side_by_side_while_other_jvms_come_and_go(port):
    subprocess.run(["javac", "-d", ".", HERE / "Secrets.java"], check=True)
    words = [ANYWHERE, "--port", port, "--", "java", "Secrets", port]
    with Launch(*words) as first:
        assert first.origin == "captured"
        subprocess.run(["java", "-version"], check=True)  # it deletes the files of ended JVMs
        with Launch("--mode=require", *words) as one, Launch("--mode=require", *words) as two:
            born, numbers, _ = zip(first.line(), one.line(), two.line(), strict=True)
            assert (len(set(born)), len(set(numbers))) == (1, 3)


NGINX = """
user www-data;
worker_processes 2;
pid {folder}/run/nginx.pid;
error_log {folder}/log/error.log;
events {{}}
http {{
    sendfile on;
    gzip on;
    access_log {folder}/log/access.log;
    client_body_temp_path {folder}/lib/body;
    fastcgi_temp_path {folder}/lib/fastcgi;
    proxy_temp_path {folder}/lib/proxy;
    scgi_temp_path {folder}/lib/scgi;
    uwsgi_temp_path {folder}/lib/uwsgi;
    server {{
        listen 127.0.0.1:{port};
        root {folder}/www;
        location /upload {{ dav_methods PUT; }}
    }}
}}
"""


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_nginx_whose_workers_are_another_user(port, public_folder):
    folder = public_folder
    for name in ("run", "log", "lib", "www"):
        (folder / name).mkdir()
    shutil.chown(folder / "www", "www-data")
    (folder / "www/index.html").write_text("one")
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, port=port))
    words = [ANYWHERE, "--port", port, "--ready=/", "--", "nginx", "-c", folder / "nginx.conf"]
    status, log = finish(*words)
    assert (status, "add -g 'daemon off;'" in log) == (1, True)

    words += ["-g", "daemon off;"]
    with Launch(*words) as first, Launch("--mode=require", *words) as copy:
        assert (first.origin, get(first.url), get(copy.url)) == ("captured", "one", "one")
        copy.process.terminate()
        assert copy.process.wait(60) == 0
    for name in ("run", "log", "lib"):  # as on a new node
        shutil.rmtree(folder / name)
        (folder / name).mkdir()
    with Launch("--mode=require", *words) as copy:
        body = os.urandom(500_000)  # a worker keeps it in lib/body, which it must own
        assert httpx.put(f"{copy.url}/upload", content=body).status_code == 201
        assert httpx.get(f"{copy.url}/upload").content == body
    assert "PUT /upload" in (folder / "log/access.log").read_text()

"""A server that root starts, and whose worker changes to another user."""

import json
import os
import resource
import sys
from pathlib import Path

from tests.workloads.command.launches import Launch, finish

SERVER = """
import json, os, resource, socket, sys, tempfile
listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
os.mkdir("spool", 0o700)
os.chown("spool", 65534, 65534)
if os.fork():
    os.wait()
os.setgid(65534)
os.setuid(65534)
resource.setrlimit(resource.RLIMIT_MSGQUEUE, (1000, 2000))
word = os.environ["WORD"]
folders = [tempfile.mkdtemp(), "spool"]
while True:
    with listener.accept()[0] as client:
        kinds = resource.RLIMIT_MSGQUEUE, resource.RLIMIT_SIGPENDING
        limits = [resource.getrlimit(kind) for kind in kinds]
        writable = [os.access(folder, os.W_OK) for folder in folders]
        private = not os.access(os.environ["RAY_CKPT_RUN_DIR"], os.X_OK)
        answer = [os.getuid(), word, writable, private, limits[0], limits[1][0]]
        client.send(json.dumps(answer, separators=",:").encode())
"""


def test_a_worker_keeps_its_user_its_files_and_its_inputs(port, public_folder, monkeypatch):
    def lower_a_limit():
        hard = resource.getrlimit(resource.RLIMIT_SIGPENDING)[1]
        resource.setrlimit(resource.RLIMIT_SIGPENDING, (777, hard))

    monkeypatch.chdir(public_folder)
    Path("server.py").write_text(SERVER)
    monkeypatch.setenv("WORD", "one")
    words = ["--port", port, "--", sys.executable, "server.py", port]
    assert finish("--mode=create", *words)[0] == 0
    os.rmdir("spool")  # as on a new node
    with Launch("--mode=require", *words, preexec_fn=lower_a_limit) as copy:
        assert json.loads(copy.line()[0]) == [65534, "one", [True, True], True, [1000, 2000], 777]
    monkeypatch.setenv("WORD", "two")
    status, log = finish("--mode=require", *words)
    assert (status, "WORD changed" in log) == (1, True)

"""A hub on loopback with one gated repository."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


def cached(name):
    """The folder of a model that `make` has downloaded."""
    home = Path(os.environ["HF_HOME"], "hub", f"models--{name.replace('/', '--')}")
    return home / "snapshots" / (home / "refs/main").read_text()


class Hub(ThreadingHTTPServer):
    def __init__(self, name, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name, self.folder = name, folder
        self.commit, self.token = os.urandom(20).hex(), f"hf_{os.urandom(16).hex()}"
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.downloads = [], []
        self.is_missing = lambda path: False  # whether to answer this request with a 404
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}

    def files(self):
        found = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)): path for path in found}

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        files = hub.files()
        name = path.removeprefix(f"/{hub.name}/resolve/").partition("/")[2]
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            self._begin(401, 0, {"X-Error-Code": "GatedRepo"})
        elif hub.is_missing(path):
            self._begin(404, 0, {})
        elif path.startswith(f"/api/models/{hub.name}/tree/"):
            self._json([_entry(name, file) for name, file in files.items()])
        elif path.startswith(f"/api/models/{hub.name}"):
            siblings = [{"rfilename": name} for name in files]
            self._json({"id": hub.name, "sha": hub.commit, "siblings": siblings})
        elif name in files:
            entry = _entry(name, files[name])
            self._begin(200, entry["size"], {"X-Repo-Commit": hub.commit, "ETag": entry["oid"]})
            if self.command == "GET":
                hub.downloads.append(name)
                with files[name].open("rb") as file:
                    shutil.copyfileobj(file, self.wfile)
        else:
            self._begin(404, 0, {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def _begin(self, status, size, headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _json(self, value):
        body = json.dumps(value).encode()
        self._begin(200, len(body), {"Content-Type": "application/json"})
        self.wfile.write(body)


def _entry(name, file):
    oid = hashlib.sha1(name.encode()).hexdigest()
    return {"type": "file", "path": name, "size": file.stat().st_size, "oid": oid}

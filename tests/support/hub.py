"""A hub on loopback with one gated repository."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

_XET_CHUNK = 64 << 10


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
        self.is_failing = lambda path: False  # whether to answer it with a 500
        self.in_xet = set()  # the files that are kept in Xet storage
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def environment(self, home):
        env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home)}
        env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "0"}
        return env | ({"HF_HUB_DISABLE_TELEMETRY": "1"} if self.in_xet else {})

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
        if path.startswith("/xet/"):
            self._xet_storage(path, files)
        elif self.headers["Authorization"] != f"Bearer {hub.token}":
            self._begin(401, 0, {"X-Error-Code": "GatedRepo"})
        elif hub.is_missing(path):
            self._begin(404, 0, {})
        elif hub.is_failing(path):
            self._begin(500, 0, {})
        elif "/xet-read-token/" in path:
            access = {"X-Xet-Access-Token": "short-lived", "X-Xet-Token-Expiration": 1 << 32}
            self._begin(200, 0, {"X-Xet-Cas-Url": f"{hub.url}/xet", **access})
        elif name in hub.in_xet:
            entry = _entry(name, files[name])
            route = f"{hub.url}/api/models/{hub.name}/xet-read-token/{hub.commit}"
            xet = {"X-Xet-Hash": _xet_hash(name), "X-Xet-Refresh-Route": route}
            linked = {"X-Linked-Etag": entry["oid"], "X-Linked-Size": entry["size"]}
            self._begin(200, 0, {"X-Repo-Commit": hub.commit, **linked, **xet})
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

    def _xet_storage(self, path, files):
        """Each file is one block of uncompressed chunks."""
        hub, file_hash = self.server, path.rpartition("/")[2]
        name = next((name for name in hub.in_xet if _xet_hash(name) == file_hash), None)
        if name is None or path.startswith("/xet/v2/"):
            return self._begin(404, 0, {})
        data = files[name].read_bytes()
        parts = [data[at : at + _XET_CHUNK] for at in range(0, len(data), _XET_CHUNK)]
        block = b"".join(2 * (b"\0" + len(part).to_bytes(3, "little")) + part for part in parts)
        if path.startswith("/xet/block/"):
            hub.downloads.append(name)
            self._begin(200, len(block), {})
            return self.wfile.write(block)
        if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return self._begin(416, 0, {})
        chunks = {"range": {"start": 0, "end": len(parts)}}
        place = {"url": f"{hub.url}/xet/block/{file_hash}", **chunks}
        place["url_range"] = {"start": 0, "end": len(block) - 1}
        terms = [{"hash": file_hash, "unpacked_length": len(data), **chunks}]
        return self._json(
            {"offset_into_first_range": 0, "terms": terms, "fetch_info": {file_hash: [place]}}
        )

    def _begin(self, status, size, headers):
        self.send_response(status)
        for name, value in {"Content-Length": size, **headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _json(self, value):
        body = json.dumps(value).encode()
        self._begin(200, len(body), {"Content-Type": "application/json"})
        self.wfile.write(body)


def _xet_hash(name):
    return hashlib.sha256(name.encode()).hexdigest()


def _entry(name, file):
    oid = hashlib.sha1(name.encode()).hexdigest()
    return {"type": "file", "path": name, "size": file.stat().st_size, "oid": oid}

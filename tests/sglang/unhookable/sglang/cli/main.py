import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from sglang.srt.server_args import prepare_server_args


class Introduce(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        about = {"pid": os.getpid(), "argv": sys.argv, "env": dict(os.environ), "path": self.path}
        self.wfile.write(json.dumps(about).encode())


def main():
    args = prepare_server_args(sys.argv[2:])
    HTTPServer((args.host, args.port), Introduce).serve_forever()

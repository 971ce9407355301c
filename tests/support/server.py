"""An HTTP server on loopback that serves a folder, with ranges, and fails on request."""

import gzip
import re
import threading
from contextlib import contextmanager, suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        name = unquote(self.path.partition("?")[0].lstrip("/"))
        path, server = Path(self.server.folder, name), self.server
        server.asked.append((self.command, self.path, self.headers))
        if not path.exists():
            return self.send_error(404)
        fault = server.head_fault(name)
        if with_body:
            with server.lock:
                server.requests.append(name)
                fault = server.fault(name, len(server.requests))
        if isinstance(fault, int):
            return self.send_error(fault)
        if isinstance(fault, tuple):
            return self.reply(*fault, b"")
        if path.is_dir():
            links = "".join(f'<a href="{held.name}">' for held in path.iterdir())
            return self.reply(200, {}, links.encode())
        stat = path.stat()
        versions = {
            "ETag": f'{"W/" * with_body}"{stat.st_mtime_ns}"',
            "Last-Modified": formatdate(stat.st_mtime, usegmt=True),
        }
        self.send_file(path.read_bytes(), {key: versions[key] for key in server.versions}, fault)

    def send_file(self, body, headers, fault=None):
        server, status = self.server, 200
        if server.compresses(self.headers.get("Accept-Encoding", "")):
            body, headers["Content-Encoding"] = gzip.compress(body, 1, mtime=0), "gzip"
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and server.has_ranges:
            begin, size = int(wanted[1]), len(body)
            if begin >= size:
                return self.send_error(416)
            status, body = 206, body[begin : int(wanted[2]) + 1 if wanted[2] else None]
            headers["Content-Range"] = f"bytes {begin}-{begin + len(body) - 1}/{size}"
        self.reply(status, headers, body, fault == "cut")

    def reply(self, status, headers, body, is_cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with self.server.lock:
                self.server.cuts += is_cut
                self.server.sent += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if is_cut else body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(folder, handler=Handler):
    """Set `fault` to a function of (file, number of the GET) that gives None, "cut", a status, or
    a status and headers. `requests` holds each GET's file, and `asked` all that came, as it came.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
    server.requests, server.asked, server.lock = [], [], threading.Lock()
    server.cuts = server.sent = 0
    server.fault, server.head_fault = lambda name, number: None, lambda name: None
    server.has_ranges, server.versions = True, ["ETag"]
    server.compresses = lambda accepted: False
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()

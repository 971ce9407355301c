"""An HTTP server on loopback that serves a folder, with ranges, and fails on request."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        name = self.path.partition("?")[0].lstrip("/")
        path, server = Path(self.server.folder, name), self.server
        if not path.is_file():
            return self.send_error(404)
        fault = None
        if with_body:
            with server.lock:
                server.requests.append(name)
                fault = server.fault(name, len(server.requests))
        if isinstance(fault, int):
            return self.send_error(fault)
        body = path.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and server.has_ranges:
            begin, size = int(wanted[1]), len(body)
            body = body[begin : int(wanted[2]) + 1 if wanted[2] else None]
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {begin}-{begin + len(body) - 1}/{size}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", str(path.stat().st_mtime_ns))
        self.end_headers()
        if with_body:
            server.cuts += fault == "cut"
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(folder):
    """Set `fault` to a function of (file, request number) that gives a status, "cut" or None."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.url = folder, f"http://127.0.0.1:{server.server_port}"
    server.requests, server.lock, server.cuts = [], threading.Lock(), 0
    server.fault, server.has_ranges = lambda name, number: None, True
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()

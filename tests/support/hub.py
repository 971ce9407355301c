"""As much of the Hugging Face Hub as `hf://` and `datasets` need, for `datasets/lab/corpus`."""

import hashlib
import json
import re
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

from support.server import Handler, serve


class HubHandler(Handler):
    def do_POST(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        server = self.server
        server.asked.append((self.command, self.path, self.headers))
        if status := server.fault(self.path, len(server.asked)):
            return self.reply(
                status, {"RateLimit": '"api";r=0;t=200'} if status == 429 else {}, b""
            )
        route = r"(?:/api)?/datasets/lab/corpus(?:/([\w-]+)/([^/]+)/?(.*))?"
        if not (asked := re.fullmatch(route, urlsplit(self.path).path)):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"}, b"")
        action, revision, path = asked[1], unquote(asked[2] or "main"), unquote(asked[3] or "")
        commit = server.branches.get(revision, revision)
        if commit not in server.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"}, b"")
        files = server.commits[commit]
        if action == "resolve":
            headers = {"X-Repo-Commit": commit}
            if path not in files:
                return self.reply(404, {**headers, "X-Error-Code": "EntryNotFound"}, b"")
            etag = f'"{hashlib.sha1(files[path]).hexdigest()}"'
            return self.send_file(files[path], {**headers, "ETag": etag})
        if action not in ("tree", "paths-info"):
            return self.reply(200, {}, json.dumps({"id": "lab/corpus", "sha": commit}).encode())
        is_recursive = "recursive=true" in self.path.lower()
        entries = [
            {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
            for name, body in files.items()
        ]
        folders = {name[: slash.start()] for name in files for slash in re.finditer("/", name)}
        entries += [{"type": "directory", "path": name, "oid": "0"} for name in folders]
        if action == "paths-info":
            wanted = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [entry for entry in entries if entry["path"] in wanted["paths"]]
            self.reply(200, {}, body := json.dumps(found).encode())
            return self.wfile.write(body)
        entries = [
            entry
            for entry in entries
            if entry["path"].rpartition("/")[0] == path
            or (is_recursive and entry["path"].startswith(path and f"{path}/"))
        ]
        if not entries:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"}, b"")
        start = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
        end, headers = start + server.page_size, {}
        if end < len(entries):
            page = f"{urlsplit(self.path).path}?recursive={is_recursive}&cursor={end}"
            headers["Link"] = f'<{server.url}{page}>; rel="next"'
        self.reply(200, headers, json.dumps(entries[start:end]).encode())


@contextmanager
def serve_hub():
    with serve(None, HubHandler) as server:

        def push(files, branch="main"):
            server.branches[branch] = f"{len(server.commits) + 1:040x}"
            server.commits[server.branches[branch]] = files

        server.commits, server.branches, server.push = {}, {}, push
        server.page_size = 1000
        server.load = {"storage_options": {"endpoint": server.url, "token": False}}
        yield server

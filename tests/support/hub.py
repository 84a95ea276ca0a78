"""A Hugging Face hub on loopback, which serves the revisions of one model from folders."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "org/model"
ROUTES = {
    "info": rf"/api/models/{MODEL}(?:/revision/(?P<revision>[^/]+))?",
    "tree": rf"/api/models/{MODEL}/tree/(?P<revision>[^/]+)",
    "file": rf"/{MODEL}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


def commit_of(branch):
    return hashlib.sha1(branch.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, branches):
        """`branches` has each branch's folder."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.branches = branches
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        for route, pattern in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                return self._answer(route, **match.groupdict())
        return self._refuse("RepoNotFound")

    def do_HEAD(self):
        self.do_GET()

    def _answer(self, route, revision, name=None):
        branches = self.server.branches
        named = [each for each in branches if (revision or "main") in (each, commit_of(each))]
        if not named:
            return self._refuse("RevisionNotFound")
        folder = branches[named[0]]
        commit = commit_of(named[0])
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        digests = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        headers = {"X-Repo-Commit": commit}
        if route == "file" and name not in files:
            return self._send(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        if route == "file":
            return self._send(200, files[name], headers | {"ETag": f'"{digests[name]}"'})
        if route == "info":
            body = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        else:
            body = [
                {"type": "file", "path": each, "size": len(data), "oid": digests[each]}
                for each, data in files.items()
            ]
        return self._send(200, json.dumps(body).encode(), headers)

    def _refuse(self, code):
        self._send(404, b"", {"X-Error-Code": code})

    def _send(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass

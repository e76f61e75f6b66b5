"""As much of the Hub as its client needs to push and to download, on loopback and in memory."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_DRIVER = """
import contextlib, io, json, sys
from isograd.cli import main
for line in sys.stdin:
    with contextlib.redirect_stdout(sys.stderr), contextlib.redirect_stderr(io.StringIO()) as said:
        code = main(line.split())
    print(json.dumps([code, said.getvalue()]), flush=True)
"""


def commit_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    """`repositories` maps a name to its revisions' files. `call` runs isograd in a process that knows no other Hub."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.repositories, self.private = f"http://127.0.0.1:{self.server_port}", {}, set()
        self.accepts_token = True
        threading.Thread(target=self.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": self.url, "HF_HOME": f"{folder}/hf", "HF_TOKEN": "hf_mock"}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "NO_PROXY": "127.0.0.1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._client = subprocess.Popen([sys.executable, "-c", _DRIVER], env=environment, cwd=folder, **pipes)

    def add(self, name, folder, revision="main"):
        self.repositories.setdefault(name, {})[revision] = {file.name: file.read_bytes() for file in folder.iterdir()}

    def call(self, line, code=0):
        """What the command wrote to stderr."""
        print(line, file=self._client.stdin, flush=True)
        seen, said = json.loads(self._client.stdout.readline())
        assert seen == code, said
        return said

    def __exit__(self, *_):
        self._client.communicate(timeout=30)
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, body, status=200, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def _handle(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/whoami-v2":
            return self._send({"name": "me"}, 200 if hub.accepts_token else 401)
        if path == "/api/validate-yaml":
            return self._send({})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            if name in hub.repositories:
                return self._send({"url": f"{hub.url}/{name}"}, 409)
            hub.repositories[name] = {"main": {}}
            if asked.get("private") or asked.get("visibility") == "private":
                hub.private.add(name)
            return self._send({"url": f"{hub.url}/{name}"})

        name, action, revision, file = re.fullmatch(
            r"(?:/api/models)?/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path
        ).groups()
        if name not in hub.repositories:
            return self._send({}, 404, X_Error_Code="RepoNotFound")
        revisions = hub.repositories[name] | {commit_of(files): files for files in hub.repositories[name].values()}
        if (files := revisions.get(revision or "main")) is None:
            return self._send({}, 404, X_Error_Code="RevisionNotFound")
        commit = commit_of(files)
        if file and file not in files:
            return self._send({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if action == "resolve":
            return self._send(files[file], X_Repo_Commit=commit, ETag=hashlib.sha1(files[file]).hexdigest())
        if action == "tree":
            entries = [{"path": key, "size": len(x), "oid": hashlib.sha1(x).hexdigest()} for key, x in files.items()]
            return self._send([entry | {"type": "file"} for entry in entries])
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self._send({"files": [{"path": entry["path"]} | modes for entry in json.loads(body)["files"]]})
        if action == "commit":
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                elif change["key"] == "deletedFile":
                    del files[change["value"]["path"]]
            return self._send({"commitUrl": f"{hub.url}/{name}/commit/{commit}", "commitOid": commit})
        siblings = [{"rfilename": key} for key in files]
        return self._send({"id": name, "sha": commit, "private": name in hub.private, "siblings": siblings})

    do_GET = do_HEAD = do_POST = _handle

"""The part of the Hub's HTTP API that pushing and downloading a model use, on a loopback port."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_mock"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def revision(self, repo):
        return hashlib.sha1(repr(sorted(self.server.repos[repo].items())).encode()).hexdigest()

    def do_GET(self):
        path, repos = unquote(urlsplit(self.path).path), self.server.repos
        match = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree)/[^/]+/?(.*))?", path)
        if not match or match[2] not in repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        _, repo, verb, name = match.groups()
        files, sha = repos[repo], self.revision(repo)
        if name and name not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        if verb == "resolve":
            return self.reply(files[name], X_Repo_Commit=sha, ETag=f'"{hashlib.sha1(files[name]).hexdigest()}"')
        if verb == "tree":
            return self.reply([{"type": "file", "path": n, "size": len(data), "oid": sha} for n, data in files.items()])
        return self.reply({"id": repo, "sha": sha, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply({})

    def do_POST(self):
        path, server = urlsplit(self.path).path, self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid token"}, 401)
        if path == "/api/repos/create":
            repo = "{organization}/{name}".format(**json.loads(body))
            server.repos.setdefault(repo, {})
            return self.reply({"url": f"{server.url}/{repo}"})
        if "/preupload/" in path:
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if name.endswith(".safetensors") else "regular" for name in names]
            files = [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in zip(names, modes, strict=True)]
            return self.reply({"files": files})
        if path.endswith("/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{server.url}/blobs/{each['oid']}"}}
            return self.reply({"transfer": "basic", "objects": objects})
        if match := re.fullmatch("/api/models/(.+)/commit/main", path):
            for line in map(json.loads, body.splitlines()):
                file = line["value"]
                if line["key"] != "header":
                    data = server.blobs[file["oid"]] if line["key"] == "lfsFile" else base64.b64decode(file["content"])
                    server.repos[match[1]][file["path"]] = data
            sha = self.revision(match[1])
            return self.reply({"commitUrl": f"{server.url}/{match[1]}/commit/{sha}", "commitOid": sha})
        return self.reply({}, 404)


@contextmanager
def mock_hub():
    """Yields the server: `url` is its address, and `repos` maps each repository to its files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.repos, server.blobs = f"http://127.0.0.1:{server.server_port}", {}, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

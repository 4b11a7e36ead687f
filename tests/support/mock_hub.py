"""The part of the Hub's HTTP API that pushing and downloading a model use, on a loopback port."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN, READ_TOKEN, USER = "hf_mock", "hf_mock_read", "someone"
_FIRST_COMMIT = "0" * 40
_READING = re.compile(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|revision|tree|commits)/([^/]+)/?(.*))?")


@dataclass
class Answer:
    """A fault that is spelt out."""

    status: int
    body: object
    headers: dict = field(default_factory=dict)


def _describe_file(name, data):
    entry = {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if name.endswith(".safetensors"):
        entry["lfs"] = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    return entry


def _commit_id(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest() if files else _FIRST_COMMIT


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

    def fails(self):
        """Acts out the next fault that a test has asked for on this path."""
        pending = next((faults for part, faults in self.server.faults.items() if part in self.path and faults), None)
        fault = pending.pop(0) if pending else None
        if callable(fault):
            fault()
            return False
        if isinstance(fault, Answer):
            self.reply(fault.body, fault.status, **fault.headers)
        elif isinstance(fault, int):
            self.reply({"error": "Mock fault"}, fault, **({"Retry_After": 7} if fault == 429 else {}))
        return pending is not None

    def branches(self, repo):
        others = {branch: files for (name, branch), files in self.server.branches.items() if name == repo}
        return {"main": self.server.repos[repo], **others}

    def do_GET(self):
        path, token = unquote(urlsplit(self.path).path), str(self.headers["Authorization"]).removeprefix("Bearer ")
        if self.fails():
            return None
        if path == "/api/whoami-v2":
            role = {TOKEN: "write", READ_TOKEN: "read"}.get(token)
            return self.reply({"name": USER, "auth": {"accessToken": {"role": role}}}, 200 if role else 401)
        if not (match := _READING.fullmatch(path)) or match[1] not in self.server.repos:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        repo, verb, revision, name = match.groups()
        branches = self.branches(repo)
        files = {**branches, _FIRST_COMMIT: {}, **{_commit_id(each): each for each in branches.values()}}.get(
            revision or "main"
        )
        if files is None:
            return self.reply({}, 404, X_Error_Code="RevisionNotFound")
        sha = _commit_id(files)
        if name and name not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        oids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if verb == "resolve":
            self.server.downloads.append(name)
            return self.reply(files[name], X_Repo_Commit=sha, ETag=f'"{oids[name]}"')
        if verb == "tree":
            return self.reply([_describe_file(name, data) for name, data in files.items()])
        if verb == "commits":
            commit = {"authors": [], "date": "2020-01-01T00:00:00.000Z", "title": "", "message": ""}
            return self.reply([{"id": each, **commit} for each in (sha, _FIRST_COMMIT)])
        siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
        return self.reply({"id": repo, "sha": sha, "private": repo in self.server.private, "siblings": siblings})

    do_HEAD = do_GET

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        if not self.fails():
            self.server.blobs[self.path.rpartition("/")[2]] = data
            self.reply({})

    def do_POST(self):
        path, server = unquote(urlsplit(self.path).path), self.server
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.fails():
            return None
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid token"}, 401)
        if path == "/api/repos/create":
            repo = "{organization}/{name}".format(**(options := json.loads(body)))
            if repo not in server.repos and (options.get("private") or options.get("visibility") == "private"):
                server.private.add(repo)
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
        if match := re.fullmatch("/api/models/(.+)/branch/(.+)", path):
            is_empty = json.loads(body).get("startingPoint") == _FIRST_COMMIT
            server.branches.setdefault(match.groups(), {} if is_empty else dict(server.repos[match[1]]))
            return self.reply({})
        if match := re.fullmatch("/api/models/(.+)/commit/(.+)", path):
            return self.commit(match[1], self.branches(match[1])[match[2]], map(json.loads, body.splitlines()))
        return self.reply({}, 404)

    def commit(self, repo, files, lines):
        for kind, file in ((line["key"], line["value"]) for line in lines):
            if kind == "header" and file.get("parentCommit") not in (None, _commit_id(files)):
                return self.reply({"error": "A commit has happened since."}, 412)
            if kind == "deletedFile":
                del files[file["path"]]
            elif kind != "header":
                is_large = kind == "lfsFile"
                files[file["path"]] = self.server.blobs[file["oid"]] if is_large else base64.b64decode(file["content"])
        self.server.commits += 1
        sha = _commit_id(files)
        return self.reply({"commitUrl": f"{self.server.url}/{repo}/commit/{sha}", "commitOid": sha})


@contextmanager
def mock_hub():
    """Yields the server. `url` is its address, `repos` maps each repository to the files on main, and `branches`
    maps (repository, branch) to its. `faults` maps a part of a path to what the next requests for it will meet:
    a status, an `Answer`, "drop" to close the connection, or a function to call before the usual answer.
    `downloads` names each file that was asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.repos, server.blobs = f"http://127.0.0.1:{server.server_port}", {}, {}
        server.branches, server.faults, server.private, server.commits = {}, {}, set(), 0
        server.downloads = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

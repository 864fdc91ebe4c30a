"""A stand-in for the Hub on loopback, which takes uploads and gives downloads as the real one does.

Like some mirrors, it cannot list a commit's tree.
"""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import yaml

TOKEN = "hf_standin"
LICENCES = ["apache-2.0", "mit"]
INFO = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/revision/(.+))?")
FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.account = {"name": "me", "orgs": [], "auth": {"accessToken": {"role": "write"}}}
        self.requests = []
        self.downloaded = []  # the names of files
        self.broken = {}  # by a part of the path: a status and its reason, or None never to answer
        self.closing = threading.Event()

    def publish(self, name, folder, branch="main"):
        """Move the branch to a new commit of the folder's files, and return that commit."""
        files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        repository = self.repositories.setdefault(name, {"private": False, "files": files, "revisions": {}})
        repository["revisions"] |= {branch: (commit, files), commit: (commit, files)}
        return commit

    def commit_and_files(self, name, revision):
        repository = self.repositories[name]
        uploaded = dict.fromkeys(("main", "0" * 40), ("0" * 40, repository["files"]))
        return repository.get("revisions", uploaded)[revision or "main"]

    def environment(self, home):
        return {"HF_ENDPOINT": self.address, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """Keep quiet."""

    def reply(self, value, status=200, code=None):
        self.send(json.dumps(value).encode(), status, {"X-Error-Code": code} if code else {})

    def send(self, body, status, headers):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def is_broken(self):
        for part, answer in self.server.broken.items():
            if part in self.path:
                if answer is None:
                    self.server.closing.wait()
                else:
                    self.reply({"error": answer[1]}, answer[0])
                return True
        return False

    def do_GET(self):
        if self.is_broken():
            return None
        path = unquote(self.path.partition("?")[0])
        self.server.requests.append(path)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid token"}, 401)
        if path == "/api/whoami-v2":
            return self.reply(self.server.account)
        if path.endswith("/auth-check/write"):
            return self.reply({})
        try:
            if asked := FILE.fullmatch(path):
                return self.send_file(*asked.groups())
            if asked := INFO.fullmatch(path):
                return self.send_info(*asked.groups())
        except KeyError:
            pass
        return self.reply({"error": "Not found"}, 404, "RepoNotFound")

    def do_HEAD(self):
        self.do_GET()

    def send_info(self, name, revision):
        commit, files = self.server.commit_and_files(name, revision)
        tags = ["blockdraft"] if b"- blockdraft" in files.get("README.md", b"") else []
        siblings = [{"rfilename": file} for file in files]
        private = self.server.repositories[name]["private"]
        self.reply({"id": name, "sha": commit, "private": private, "tags": tags, "siblings": siblings})

    def send_file(self, name, revision, file):
        commit, files = self.server.commit_and_files(name, revision)
        if self.command == "GET" and file in files:  # before the reply, which lets the test go on
            self.server.downloaded.append(file)
        self.send(files[file], 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(files[file]).hexdigest()}"'})

    def do_POST(self):
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        asked = lines[0]
        if self.is_broken():
            return
        if self.path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            is_private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repositories.setdefault(name, {"private": is_private, "files": {}})
            self.reply({"url": f"{self.server.address}/{name}"})
        elif "/preupload/" in self.path:
            self.reply(
                {
                    "files": [
                        {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in asked["files"]
                    ]
                }
            )
        elif "/commit/" in self.path:
            name = self.path.removeprefix("/api/models/").partition("/commit/")[0]
            files = [line["value"] for line in lines if line["key"] == "file"]
            self.server.repositories[name]["files"] |= {one["path"]: base64.b64decode(one["content"]) for one in files}
            self.reply({"commitUrl": f"{self.server.address}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40})
        else:
            licence = (yaml.safe_load(asked["content"].split("---")[1]) or {}).get("license")
            errors = [] if licence in (None, *LICENCES) else [{"message": f'"license" must be one of {LICENCES}'}]
            self.reply({"errors": errors, "warnings": []}, 400 if errors else 200)


@contextmanager
def stand_in_hub(monkeypatch, home):
    """Point this process at it, with an empty cache under `home`."""
    from huggingface_hub import constants

    with Hub() as hub:
        template = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()

"""A stand-in for the Hub on loopback, which takes uploads as the real one does."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_standin"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """Keep quiet."""

    def reply(self, value, status=200, code=None):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        name = self.path.partition("?")[0].removeprefix("/api/models/")
        repository = self.server.repositories.get(name)
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid token"}, 401)
        elif name == "/api/whoami-v2":
            self.reply({"name": "me"})
        elif repository is None:
            self.reply({"error": "Not found"}, 404, "RepoNotFound")
        else:
            tags = ["blockdraft"] if b"- blockdraft" in repository["files"].get("README.md", b"") else []
            siblings = [{"rfilename": file} for file in repository["files"]]
            self.reply({"id": name, "private": repository["private"], "tags": tags, "siblings": siblings})

    def do_POST(self):
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        asked = lines[0]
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
            self.reply({"errors": [], "warnings": []})


@contextmanager
def stand_in_hub(monkeypatch):
    """Yield its repositories, by name."""
    from huggingface_hub import constants

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repositories = {}
        server.address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.repositories
        finally:
            server.shutdown()

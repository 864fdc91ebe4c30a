"""A stand-in for W&B's server, on loopback, which keeps runs as that does."""

import gzip
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Run:
    fields: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: str = "{}"
    state: str = "running"

    def logged(self, key):
        return [row[key] for row in self.history if key in row]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """Keep quiet."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.requests.append((self.path, body))
        status, answer = self.server.status, {}
        if status is None:
            self.server.closing.wait()
            return
        if status != 200:
            answer = {"errors": [{"message": "Not for you"}]}
        elif self.path == "/graphql":
            answer = {"data": self._query(**json.loads(body))}
        elif self.path.endswith("/file_stream"):
            self._stream(self.server.runs["/".join(self.path.split("/")[2:5])], json.loads(body))
        text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_CONNECT = do_GET = do_PUT = do_POST

    def _query(self, query, variables=None, **_):
        given = {name: value for name, value in (variables or {}).items() if value is not None}
        entity, project, name = given.get("entity") or "me", given.get("project"), given.get("name")
        path = f"{entity}/{project}/{name}"
        if "upsertBucket" in query:
            run = self.server.runs.setdefault(path, Run())
            run.fields |= given
            owner = {"id": "1", "name": project, "entity": {"id": "1", "name": entity}}
            bucket = {"id": path, "name": name, "displayName": run.fields.get("displayName"), "project": owner}
            return {"upsertBucket": {"bucket": {**bucket, "historyLineCount": len(run.history)}}}
        if "RunResumeStatus" in query:
            run = self.server.runs.get(path)
            bucket = run and {
                **{"id": path, "name": name, "summaryMetrics": run.summary, "config": run.fields.get("config")},
                **{"historyLineCount": len(run.history), "logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]"},
                **{"historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]), "wandbConfig": '{"t": 1}'},
            }
            return {"model": {"id": "1", "name": project, "entity": {"id": "1", "name": entity}, "bucket": bucket}}
        if "createRunFiles" in query:
            files = [{"name": file, "uploadUrl": f"{self.server.url}/upload/{file}"} for file in given["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}}}
        return {}

    def _stream(self, run, sent):
        files = sent.get("files") or {}
        if lines := files.get("wandb-history.jsonl"):
            run.history[lines["offset"] :] = map(json.loads, lines["content"])
        if lines := files.get("wandb-summary.json"):
            run.summary = lines["content"][-1]
        if sent.get("preempting"):
            run.state = "preempting"
        if sent.get("exitcode") == 1:
            time.sleep(self.server.failure_delay)
        if sent.get("complete"):
            run.state = "preempted" if run.state == "preempting" else "failed" if sent["exitcode"] else "finished"


@contextmanager
def stand_in_wandb(monkeypatch, home):
    """Set its `status` to refuse every request, or to None to leave them unanswered."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.failure_delay = 0  # seconds for which the news of a failure is under way
        server.status, server.runs, server.requests, server.closing = 200, {}, [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        own = {"BASE_URL": server.url, "_STATS_COREWEAVE_METADATA_BASE_URL": server.url, "API_KEY": "a" * 40}
        for name, value in {**own, "CONFIG_DIR": home, "DATA_DIR": home, "CACHE_DIR": home}.items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        # Whatever is meant for another host arrives here too, as a request for a proxy.
        for name, value in {"http_proxy": server.url, "https_proxy": server.url, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()

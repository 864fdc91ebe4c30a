"""`sglang.launch_server`, as it is timed."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from actors.engines.process import free_port
from actors.engines.server import Access, Server
from actors.engines.sglang.engine import constraint
from pipeline.decoding.requests import Request


class SGLangServer(Server):
    @property
    def cache_tokens(self) -> int:
        return self._facts["max_total_num_tokens"] * len(self._facts["internal_states"])

    def most_running(self, tokens_each: float) -> int:
        state = self._facts["internal_states"][0]
        limits = [state["effective_max_running_requests_per_dp"], self._facts["max_total_num_tokens"] / tokens_each]
        if sliding := state["memory_usage"]["token_capacity_swa"]:
            limits.append(sliding / min(tokens_each, self._setup.target.cache.window or tokens_each))
        return max(1, int(min(limits))) * len(self._facts["internal_states"])

    @cached_property
    def _facts(self) -> dict[str, Any]:
        return self._ask("/server_info").json()

    def _arrange_access(self, scratch: Path) -> Access:
        """Without a key, anyone could have it write out its requests. Anyone can read a command line, too."""
        keys = scratch / "keys.yaml"
        keys.write_text(json.dumps({"api-key": self._key, "admin-api-key": self._key}))
        port = free_port()
        flags = ["--host", "127.0.0.1", "--port", str(port), "--config", str(keys)]
        return Access(flags, {"SGLANG_HOST_IP": "127.0.0.1"}, f"http://127.0.0.1:{port}")

    def _flush(self) -> bool:
        """This empties its lookup's memory too. It would take seconds to notice that we have hung up."""
        self.http.post("/abort_request", json={"abort_all": True}).raise_for_status()
        return self.http.post("/flush_cache", params={"timeout": 1}).is_success

    @staticmethod
    def grammar_fields(request: Request, options: dict[str, Any]) -> dict[str, Any]:
        fields = constraint(request, options)
        return {"response_format": json.loads(fields["structural_tag"])} if "structural_tag" in fields else fields

"""`vllm serve`, as it is timed."""

import json
import re
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from actors.engines.server import Access, Server
from actors.engines.vllm.engine import SWITCHES, constraint
from actors.engines.vllm.memory import SERVED_REQUESTS, request_bytes, states_of_a_request
from pipeline.decoding.requests import Request

USUAL_CHUNK = 2048
PASSES_UNDER_WAY = 2


class VLLMServer(Server):
    @property
    def cache_tokens(self) -> int | None:
        tokens = self._cache.get("kv_cache_size_tokens")
        return int(tokens) if tokens else None

    def most_running(self, tokens_each: float) -> int:
        """vLLM says only how many of its longest requests fit."""
        flags = dict(pairwise(self._words))
        slots = int(flags.get("--max-num-seqs", SERVED_REQUESTS))
        granted = self._cache
        if "kv_cache_max_concurrency" not in granted:  # for a target without attention
            return slots
        setup = self._setup
        proposals = json.loads(flags.get("--speculative-config", "{}")).get("num_speculative_tokens", 0)
        states = states_of_a_request(granted["enable_prefix_caching"] == "True", proposals)
        itemsize = 1 if "fp8" in granted["cache_dtype"] else 4 if self._hardware.dtype == "float32" else 2
        chunk = int(flags.get("--max-num-batched-tokens", USUAL_CHUNK))
        longest, usual = (
            request_bytes(setup.target.cache, tokens, setup.tensor_parallel, itemsize, states, in_flight)
            for tokens, in_flight in (
                (self._model["max_model_len"], PASSES_UNDER_WAY * chunk),
                (tokens_each + int(granted["block_size"]), 0),
            )
        )
        return max(1, min(slots, int(float(granted["kv_cache_max_concurrency"]) * longest / usual)))

    @cached_property
    def _cache(self) -> dict[str, str]:
        """What it says of its cache. With `--disable-log-stats`, that is nothing."""
        line = re.search(r"^vllm:cache_config_info\{.*", self._ask("/metrics").text, re.MULTILINE)
        labels = re.findall(r'(\w+)="([^"]*)"', line[0]) if line else []
        return {name: value for name, value in labels if value != "None"}

    def _arrange_access(self, scratch: Path) -> Access:
        """It flushes only in a mode that opens its workers to every caller, key or none. So it gets no port."""
        socket = str(scratch / "socket")
        variables = SWITCHES | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": self._key}
        return Access(["--host", "127.0.0.1", "--uds", socket], variables, socket=socket)

    def _flush(self) -> bool:
        return self.http.post("/reset_prefix_cache").raise_for_status().json()["success"]

    @staticmethod
    def grammar_fields(request: Request, options: dict[str, Any]) -> dict[str, Any]:
        grammar = constraint(request, options)
        return {"structured_outputs": grammar} if grammar else {}

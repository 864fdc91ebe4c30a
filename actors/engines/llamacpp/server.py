"""`llama-server`, as it is timed."""

import json
import re
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx

from actors.engines.client import BrokenStream, Client
from actors.engines.server import Access, Server
from pipeline.decoding.requests import DecodeOptions, Generation, Request

ROUNDS = "spec_decode_num_drafts_total"
ACCEPTED = 'spec_decode_num_accepted_tokens_per_pos_total{{position="{}"}}'


class WholeAnswers(Client):
    """Its streams leave out the ids of tokens that end inside a character, so an answer is fetched whole."""

    async def complete(self, request: Request, options: DecodeOptions) -> Generation:
        sampling = options.sampling
        body = {
            "prompt": request.input_ids,
            "n_predict": request.longest_answer(options),
            "samplers": ["temperature", "top_k", "top_p"],
            "temperature": sampling.temperature,
            "top_k": sampling.top_k if sampling.temperature else 1,
            "top_p": sampling.top_p,
            "return_tokens": True,
            **self._fields(request),
        }
        url = str(self._api.base_url.join("/completion"))
        answer = (await self._api.post(url, cast_to=httpx.Response, body=body)).json()
        ended = time.perf_counter()
        self._on_progress()
        if answer["truncated"]:
            raise BrokenStream("an answer outgrew its context. Raise target.llamacpp_options.ctx_size")
        began = ended - answer["timings"]["predicted_ms"] / 1000
        return Generation(answer["tokens"], answer["stop_type"] == "eos", began=began, ended=ended)


class LlamaCppServer(Server):
    client_type = WholeAnswers
    compiles = False
    _counted: Counter[str] | None = None  # when it was last idle

    @property
    def cache_tokens(self) -> None:
        return None

    def most_running(self, tokens_each: float) -> int:
        return self._ask("/props").json()["total_slots"]

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        self._is_alone = options.batch_size == 1
        super().submit(key, request, options)

    def collect(self) -> dict[str, Generation]:
        """It counts rounds only in total, so a request has its own counts only if it ran alone."""
        answered = super().collect()
        proposals = dict(pairwise(self._words)).get("--spec-draft-n-max")
        if answered and self._is_alone and proposals:
            before, self._counted = self._counted or Counter[str](), self._metrics()
            own = self._counted - before
            reaching = [own[ROUNDS], *(own[ACCEPTED.format(place)] for place in range(int(proposals))), 0]
            for generation in answered.values():
                counts = [these - further for these, further in pairwise(reaching)]
                # A round without proposals is not counted at all. The first token comes from the prompt's pass.
                counts[0] += max(0, len(generation.output_ids) - 1 - sum(reaching))
                generation.accepted_counts = counts
        return answered

    def _metrics(self) -> Counter[str]:
        lines = re.findall(r"^llamacpp:(\S+) (\d+)$", self._ask("/metrics").text, re.MULTILINE)
        return Counter({name: int(value) for name, value in lines})

    def _arrange_access(self, scratch: Path) -> Access:
        socket = str(scratch / "server.sock")
        flags = ["--host", socket, "--metrics", "--cache-ram", "0"]
        return Access(flags, {"LLAMA_API_KEY": self._key}, socket=socket)

    def _flush(self) -> bool:
        """No request uses its prompt cache, so it only has to be idle."""
        self._counted = self._metrics()
        return not self._counted["requests_processing"] and not self._counted["requests_deferred"]

    def _fields(self, request: Request) -> dict[str, Any]:
        return {"cache_prompt": False, **self.grammar_fields(request, self._setup.options)}

    @staticmethod
    def grammar_fields(request: Request, options: dict[str, Any]) -> dict[str, Any]:
        grammar = request.grammar
        if grammar is None:
            return {}
        return {"json_schema": json.loads(grammar.text)} if grammar.kind == "json_schema" else {"grammar": grammar.text}

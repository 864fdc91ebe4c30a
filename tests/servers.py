"""A small OpenAI-compatible server of tiny targets, and a gateway with faults to put before it or a real one."""

import http.client
import json
import threading
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Grammar, Request
from pipeline.decoding.sampling import Sampling
from pipeline.target import likeness


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        with suppress(ConnectionError):
            self.server.owner.handle(self, json.loads(body or "{}"))

    do_POST = do_GET

    def reply(self, status, text, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(text.encode())

    def refuse(self, status, message, **headers):
        self.reply(status, json.dumps({"error": {"message": message}}), **headers)

    def log_message(self, *arguments):
        pass


@contextmanager
def listening(owner):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.owner = owner
        owner.port = server.server_port
        owner.url = f"http://127.0.0.1:{owner.port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield owner
        finally:
            server.shutdown()


@cache
def _parts_of(target):
    return target.spec.tokenizer(), Decoder(target)


class TinyServer:
    """`models` are targets by their names. With `thinking`, it holds a grammar back, as a reasoning parser does."""

    def __init__(self, models, longest=512, thinking=None):
        self.models = models
        self.longest = longest
        self.thinking = thinking
        self._decoding = threading.Lock()

    def handle(self, http, body):
        if http.path == "/v1/models":
            cards = [{"id": name, "max_model_len": self.longest} for name in self.models]
            return http.reply(200, json.dumps({"data": cards}))
        if http.path != "/v1/completions" or body["model"] not in self.models:
            return http.refuse(404, "Not Found")
        tokenizer, decoder = _parts_of(self.models[body["model"]])
        prompt = body["prompt"]
        prompt = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        grammar, thinking = self._grammar(body.get("structured_outputs", {}))
        sampling = Sampling(body.get("temperature", 0), max(0, body.get("top_k", 0)), body.get("top_p", 1))
        request = Request(prompt, grammar=grammar, thinking=thinking)
        with self._decoding:
            (written,) = decoder.decode([request], DecodeOptions(body["max_tokens"], sampling))
        choices = [{"token_ids": [token]} for token in written.output_ids]
        if body.get("return_token_ids"):
            choices[0]["prompt_token_ids"] = prompt
        else:
            choices = [{}]
        choices[-1]["finish_reason"] = "stop" if written.finished else "length"
        chunks = [{"choices": [choice]} for choice in choices]
        chunks.append({"choices": [], "usage": {"completion_tokens": len(written.output_ids)}})
        return http.reply(200, "".join(f"data: {text}\n\n" for text in [*map(json.dumps, chunks), "[DONE]"]))

    def _grammar(self, given):
        return (Grammar("regex", given["regex"]), self.thinking) if "regex" in given else (None, None)


class Gateway:
    """`fault(http, body)` sees each request first. It returns "cut", "stall", "done" if it has replied, or None."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.fault = lambda http, body: None
        self.headers = []
        self.most_at_once = 0
        self._at_once = 0
        self._counting = threading.Lock()

    def handle(self, client, body):
        with self._counting:
            self.headers.append(dict(client.headers))
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
            fault = self.fault(client, body)
        try:
            status, text = (None, "") if fault == "done" else self._forward(client, body)
        finally:
            with self._counting:
                self._at_once -= 1
        if status:
            client.reply(status, text[: len(text) // 3] if fault else text)
        if fault == "stall":
            client.rfile.read()  # until the client hangs up

    def _forward(self, client, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.upstream)
        try:
            headers = {"content-type": "application/json", "authorization": client.headers["authorization"]}
            connection.request(client.command, client.path, json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        except (OSError, http.client.HTTPException):
            return 502, "Bad Gateway"
        finally:
            connection.close()


def is_an_answer(body):
    """The checks of a server ask for fewer tokens."""
    return body.get("max_tokens", 0) > likeness.ANSWER_TOKENS


def in_turn(*faults):
    """Give each of the first answers one of these: a word for the gateway, a function of the client, or None."""
    left = list(faults)

    def fault(http, body):
        one = left.pop(0) if left and is_an_answer(body) else None
        return one(http) if callable(one) else one

    fault.left = left
    return fault


def refusing(status, message="not now", **headers):
    return lambda http, body=None: http.refuse(status, message, **headers) or "done"

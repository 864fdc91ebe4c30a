"""The engines that serve drafters. One is offered only where it computes what was trained."""

from pathlib import Path
from typing import Protocol

from pipeline.serving import llamacpp, sglang, vllm
from pipeline.serving.pair import Pair


class Server(Protocol):
    def refusal(self, pair: Pair) -> str | None:
        """Say why the engine cannot serve the pair as it was trained, if it cannot."""

    def command(self, pair: Pair, draft: str) -> str:
        """Return the shell commands, one to a line. `draft` is a folder's absolute path, or a Hub id."""

    def remark(self, pair: Pair) -> str:
        """Return what a user should know before running them."""


SERVERS: dict[str, Server] = {"SGLang": sglang, "vLLM": vllm, "llama.cpp": llamacpp}


def refusals(pair: Pair) -> dict[str, str]:
    reasons = {name: server.refusal(pair) for name, server in SERVERS.items()}
    return {name: reason for name, reason in reasons.items() if reason}


def serve_commands(pair: Pair, draft: Path | str) -> dict[str, str]:
    return {name: server.command(pair, str(draft)) for name, server in SERVERS.items() if not server.refusal(pair)}

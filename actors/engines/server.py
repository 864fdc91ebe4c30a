"""A serving engine's own server, started by a launch command, and the client that times it."""

import os
import secrets
import shlex
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from actors.engines.client import Client
from actors.engines.description import program_path
from actors.engines.process import GuardedProcess, unlink_shared_memory
from actors.engines.protocol import EngineSetup
from actors.runtime.hardware import Hardware
from pipeline.decoding.requests import DecodeOptions, Generation, Request

POLL_SECONDS = 0.25
ASKING_SECONDS = 60  # for a question to the server, and for it to become idle


@dataclass(frozen=True)
class Access:
    """What is added to a command, so that we can reach its server and flush it, and other users cannot."""

    flags: list[str]
    variables: dict[str, str]
    url: str = "http://localhost"
    socket: str | None = None  # in place of the URL's port


@dataclass
class Effort:
    """Of the client, while requests are under way."""

    seconds: float = 0.0
    processor_seconds: float = 0.0


class Server(ABC):
    """Call `stop` whatever happens."""

    client_type = Client
    compiles = True  # whether its first requests take far longer

    def __init__(self, command: str, setup: EngineSetup, hardware: Hardware) -> None:
        self.command = command
        self.effort = Effort()
        self._setup = setup
        self._hardware = hardware
        self._words = shlex.split(command)
        self._key = secrets.token_hex()
        self._sent: set[int] = set()
        self._client: Client | None = None
        scratch = Path(tempfile.mkdtemp(prefix="server-"))  # which only this user can enter
        self._access = access = self._arrange_access(scratch)
        self.http = httpx.Client(
            base_url=access.url,
            headers={"Authorization": f"Bearer {self._key}"},
            transport=httpx.HTTPTransport(uds=access.socket, trust_env=False),
            timeout=ASKING_SECONDS,
            trust_env=False,
        )
        # `env` reads the variables at the head of a command.
        words = ["env", *self._words, *access.flags]
        if "python" in words[:3]:
            words[words.index("python")] = sys.executable
        self.process = GuardedProcess(words, _environment() | access.variables, scratch)

    def wait_until_ready(self) -> None:
        from openai import AsyncOpenAI  # which takes a second that other jobs need not wait

        while not self._is_ready():
            self._check_alive()
            time.sleep(POLL_SECONDS)
        self._model = self._ask("/v1/models").json()["data"][0]
        unlink_shared_memory()
        # A connection serves one request. One that is kept may be closed by the server just as it is used again.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.AsyncHTTPTransport(uds=self._access.socket, limits=limits, trust_env=False)
        api = AsyncOpenAI(
            base_url=f"{self._access.url}/v1",
            api_key=self._key,
            timeout=None,
            max_retries=0,
            http_client=httpx.AsyncClient(transport=transport, trust_env=False),
        )
        stop_ids = list(self._setup.target.stop_ids)
        self._client = self.client_type(api, self._model["id"], stop_ids, self._fields, self._hardware.pulse.beat)

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        assert self._client is not None
        self._client.submit(key, request, options)

    def collect(self) -> dict[str, Generation]:
        assert self._client is not None
        began, used = time.perf_counter(), time.thread_time()
        answered = self._client.collect()
        self.effort.seconds += time.perf_counter() - began
        self.effort.processor_seconds += time.thread_time() - used
        self._check_alive()
        return answered

    def forget(self) -> None:
        assert self._client is not None
        self._client.cancel()
        deadline = time.monotonic() + ASKING_SECONDS
        while not self._flush():
            if time.monotonic() > deadline:
                raise TimeoutError(f"it did not flush its cache within {ASKING_SECONDS} seconds")
            self._hardware.pulse.beat()
            time.sleep(POLL_SECONDS)
        self._sent.clear()

    def stop(self) -> None:
        self.process.stop()
        self.http.close()
        if self._client is not None:
            self._client.close()

    @property
    @abstractmethod
    def cache_tokens(self) -> int | None: ...

    @abstractmethod
    def most_running(self, tokens_each: float) -> int:
        """Return how many such requests it has room for, by its own word."""

    @abstractmethod
    def _arrange_access(self, scratch: Path) -> Access: ...

    @abstractmethod
    def _flush(self) -> bool:
        """Have it drop all that it remembers of requests. Return False while it is too busy for that."""

    @staticmethod
    @abstractmethod
    def grammar_fields(request: Request, options: dict[str, Any]) -> dict[str, Any]:
        """Spell the request's grammar for a server that has these options."""

    def _fields(self, request: Request) -> dict[str, Any]:
        """A salt keeps a prompt that comes again out of the prefix cache. Different ones share their beginnings."""
        prompt = hash(tuple(request.input_ids))
        salt = {"cache_salt": secrets.token_hex(8)} if prompt in self._sent else {}
        self._sent.add(prompt)
        return self.grammar_fields(request, self._setup.options) | salt

    def _ask(self, path: str) -> httpx.Response:
        return self.http.get(path).raise_for_status()

    def _is_ready(self) -> bool:
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success
        return False

    def _check_alive(self) -> None:
        if ending := self.process.ending():
            raise ChildProcessError(f"its process {ending}")


def _environment() -> dict[str, str]:
    """Return ours, in which a command finds this Python's programs and packages, and reaches itself directly."""
    unproxied = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), "127.0.0.1"]))
    return {
        **os.environ,
        "PATH": program_path(),
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONSAFEPATH": "1",  # or the working directory would come before those
        "no_proxy": unproxied,
        "NO_PROXY": unproxied,
    }

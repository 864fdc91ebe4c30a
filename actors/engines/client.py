"""Stream completions from an OpenAI-compatible server, with token ids both ways."""

import asyncio
import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pipeline.decoding.requests import DecodeOptions, Generation, Request

if TYPE_CHECKING:
    from openai import AsyncOpenAI

WAIT_SECONDS = 0.25


class BrokenStream(Exception):
    """The server began an answer, and did not give all of it."""

    def __init__(self, reason: str, status_code: int | None = None) -> None:
        super().__init__(reason)
        self.status_code = status_code  # which a server may send in the stream, once the stream's own has gone out


class Client:
    """Its requests go on only during `collect`, which raises what any of them has raised.

    `fields` gives those of a request that servers spell differently, and `on_progress` is called as tokens come.
    """

    def __init__(
        self,
        api: "AsyncOpenAI",
        model: str,
        stop_ids: list[int],
        fields: Callable[[Request], dict[str, Any]],
        on_progress: Callable[[], None],
    ) -> None:
        self._api = api
        self._model = model
        self._stop_ids = stop_ids
        self._fields = fields
        self._on_progress = on_progress
        self._loop = asyncio.new_event_loop()
        self._under_way: dict[asyncio.Task[Generation], str] = {}

    def submit(self, key: str, request: Request, options: DecodeOptions) -> None:
        self._under_way[self._loop.create_task(self.complete(request, options))] = key

    def collect(self) -> dict[str, Generation]:
        waiting = asyncio.wait(self._under_way, timeout=WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        done, _ = self._loop.run_until_complete(waiting)
        return {self._under_way.pop(task): task.result() for task in done}

    def cancel(self) -> None:
        """Hang up on the requests under way, which makes a server drop them."""
        for task in self._under_way:
            task.cancel()
        if self._under_way:
            self._loop.run_until_complete(asyncio.gather(*self._under_way, return_exceptions=True))
        self._under_way.clear()

    def close(self) -> None:
        self.cancel()
        self._loop.run_until_complete(self._api.close())
        self._loop.close()

    async def complete(self, request: Request, options: DecodeOptions) -> Generation:
        """The lines are read as plain JSON. The library's typed chunks cost so much that they would slow a timing."""
        sampling = options.sampling
        generation = Generation()
        reason = counted = None
        async with self._api.completions.with_streaming_response.create(
            model=self._model,
            prompt=None,
            max_tokens=request.longest_answer(options),
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={
                "prompt": request.input_ids,  # as an argument, it would be checked id by id, which is slow
                "return_token_ids": True,
                "top_k": sampling.top_k or -1,
                "stop_token_ids": self._stop_ids,
                # A server would take these from the model's generation_config.json.
                "min_p": 0,
                "repetition_penalty": 1,
                **self._fields(request),
            },
        ) as response:
            async for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                match chunk:
                    case {"error": {"message": message, "code": int(status)}}:
                        raise BrokenStream(str(message), status)
                    case {"error": error}:
                        raise BrokenStream(str(error))
                for choice in chunk["choices"]:
                    generation.add(choice.get("token_ids") or [])
                    reason = choice.get("finish_reason") or reason
                counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
                self._on_progress()
        if reason not in ("stop", "length") or counted is None:
            raise BrokenStream(f"an answer ended with the reason {reason}" if reason else "an answer was cut off")
        if counted != len(generation.output_ids):
            raise BrokenStream(f"an answer of {counted} tokens came with {len(generation.output_ids)} token ids")
        generation.finished = reason == "stop"
        generation.ended = time.perf_counter()
        return generation

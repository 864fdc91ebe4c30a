"""Send a request to a user's server again, for as long as its trouble may pass."""

import asyncio
import json
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from itertools import count
from typing import TypeVar

from openai import APIConnectionError, APIError, APIStatusError

from actors.engines.client import BrokenStream
from pipeline.errors import UserError, lost_connection

T = TypeVar("T")
FIRST_PAUSE = 0.25
LONGEST_PAUSE = 10
SILENT_SHARE = 0.25  # of the timeout, after which a silent request is dropped and sent again
REMINDER_SECONDS = 60
BUSY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_on_chunk: ContextVar[Callable[[], None]] = ContextVar("on_chunk")


class Refused(Exception):
    """Asking again would not help."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"HTTP {status}: {reason}")
        self.status = status


def hear_chunk() -> None:
    """Call this from a request, whenever a part of its reply has come."""
    _on_chunk.get()()


class Retrier:
    """It gives up once no answer has got further for `timeout` seconds, or none could connect for `connect_timeout`."""

    def __init__(
        self, timeout: float, connect_timeout: float, warn: Callable[[str], None], quoted: Callable[[object], str]
    ) -> None:
        self.absences = 0  # failures of answers, after which the server may be another one
        self._timeout = timeout
        self._connect_timeout = min(timeout, connect_timeout)
        self._warn = warn
        self._quoted = quoted
        self._progressed = self._not_before = self._quiet_until = time.monotonic()

    def note_progress(self) -> None:
        self._progressed = time.monotonic()

    async def run(self, request: Callable[[], Awaitable[T]], before: Callable[[], Awaitable[None]] | None = None) -> T:
        """An answer has a check `before` each try. The check's own requests have none, and are not progress."""
        furthest = 0

        def got_to(chunks: int) -> None:
            nonlocal furthest
            if before and chunks > furthest:  # or a stream that is always cut would go on for ever
                furthest = chunks
                self.note_progress()

        pause = FIRST_PAUSE
        while True:
            while (rest := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(rest)
            if before:
                await before()
            try:
                return await self._unless_silent(request, got_to)
            except Exception as error:
                trouble = self._trouble(error)
                if before and getattr(error, "status_code", None) != HTTPStatus.TOO_MANY_REQUESTS:
                    self.absences += 1
                left = self._seconds_left(error, trouble)
                self._not_before = max(self._not_before, time.monotonic() + min(_retry_after(error), left))
            await asyncio.sleep(min(pause * random.uniform(0.5, 1), left))
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _unless_silent(self, request: Callable[[], Awaitable[T]], got_to: Callable[[int], None]) -> T:
        seconds = SILENT_SHARE * self._timeout
        chunks = count(1)

        def on_chunk() -> None:
            got_to(next(chunks))
            if not limit.expired():
                limit.reschedule(asyncio.get_running_loop().time() + seconds)

        _on_chunk.set(on_chunk)
        async with asyncio.timeout(seconds) as limit:
            return await request()

    def _trouble(self, error: Exception) -> str:
        """Say what went wrong, or raise what will not pass."""
        if status := getattr(error, "status_code", None):
            body = error.body if isinstance(error, APIStatusError) else error
            reason = self._quoted(body.get("message") or body.get("detail") or body if isinstance(body, dict) else body)
            if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in BUSY:
                raise Refused(status, reason) from None
            return f"HTTP {status}: {reason}"
        if isinstance(error, TimeoutError):
            return f"it sent nothing for {SILENT_SHARE * self._timeout:g} seconds"
        if isinstance(error, json.JSONDecodeError):
            return "an answer was cut off"
        if isinstance(error, APIError | BrokenStream) or lost_connection(error):
            cause = error.__cause__ or error
            return self._quoted(str(cause) or type(cause).__name__)
        raise error

    def _seconds_left(self, error: Exception, trouble: str) -> float:
        now = time.monotonic()
        patience = self._connect_timeout if isinstance(error, APIConnectionError) else self._timeout
        left = self._progressed + patience - now
        if left <= 0:
            raise UserError(
                f"The server at target.url has made no progress for {patience:g} seconds ({trouble}). Check the URL "
                "and the server, or set target.url=null to do without it. Run again, and no saved answer is lost."
            ) from None
        if now >= self._quiet_until:
            self._warn(f"Waiting for the server at target.url ({trouble}). Trying again for up to {left:.0f} seconds.")
            self._quiet_until = now + REMINDER_SECONDS
        return left


def _retry_after(error: Exception) -> float:
    """The header holds seconds or a date."""
    given = error.response.headers.get("retry-after", "") if isinstance(error, APIStatusError) else ""
    with suppress(ValueError):
        return max(0, float(given))
    with suppress(ValueError):
        return parsedate_to_datetime(given).timestamp() - time.time()
    return 0

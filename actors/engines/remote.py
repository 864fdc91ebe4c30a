"""A user's running server, which writes answers only while it is known to serve the target."""

import asyncio
import json
import pkgutil
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import PurePosixPath
from typing import Any, TypeVar

import numpy as np
from openai import AsyncOpenAI

from actors.engines.client import BrokenStream, Client
from actors.engines.registry import SERVERS
from actors.engines.retrying import Refused, Retrier, hear_chunk
from pipeline.decoding.grammar import GrammarCompiler
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.errors import UserError, require
from pipeline.target.first_layers import NoReference
from pipeline.target.likeness import Distance, Reference, write_passages
from pipeline.target.spec import TargetSpec

T = TypeVar("T")
KEY_VARIABLE = "BLOCKDRAFT_API_KEY"
MOST_MODELS = 8  # that are tried, where none has the target's name
SAMPLED_TOKENS = 48
SPARE_TOKENS = 8  # SGLang takes a few less than it lists
SAME_MODEL = "Give the URL of the target's server, or the served model as target.path."
CURES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: f"Set {KEY_VARIABLE} to the server's key.",
    HTTPStatus.FORBIDDEN: f"Set {KEY_VARIABLE} to a key that may use the model.",
    HTTPStatus.NOT_FOUND: "Give the address under which it has /v1/models and /v1/completions.",
}


class Unfit(UserError):
    """One of the server's models will not do."""


@dataclass(frozen=True)
class Served:
    name: str
    root: str  # what the server loaded, where it says so
    longest: int | None  # the tokens of a prompt with its answer


class RemoteServer(Client):
    """Its checks are sent one by one, in the place of a request that waits for them, and so add no load."""

    def __init__(
        self, api: AsyncOpenAI, target: TargetSpec, name: str | None, retrier: Retrier, warn: Callable[[str], None]
    ) -> None:
        super().__init__(api, "", list(target.stop_ids), self._grammar_fields, hear_chunk)
        self._target = target
        self._given_name = name
        self._retrier = retrier
        self._warn = warn
        self._served = Served("", "", None)
        self._prompts: list[list[int]] = []
        self._longest = 0
        self._reference: Reference | NoReference | None = None
        self._distance = Distance()
        self._checking = asyncio.Lock()
        self._absences_checked = 0
        self._waits_for_reasoning = False

    def candidates(self) -> list[Served]:
        """Return the models that may be the target, by all that can be checked without its weights."""
        return self._loop.run_until_complete(self._candidates())

    def check(self, prompts: list[list[int]], longest: int) -> Served:
        """Find the target among the server's models, by its answers to these prompts. It comes before any `submit`."""
        self._prompts = prompts
        self._longest = longest
        self._loop.run_until_complete(self._find_target())
        return self._served

    def close(self) -> None:
        """Also end a check that a signal has cut short, and the streams that the library has left open."""
        while tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        super().close()

    async def complete(self, request: Request, options: DecodeOptions) -> Generation:
        waited = self._waits_for_reasoning
        generation = await self._answer(replace(request, thinking=None) if waited else request, options)
        if self._follows_grammar(request, generation):
            return generation
        require(
            request.thinking and not waited,
            "The server at target.url wrote an answer that breaks its grammar. Have the server use xgrammar and its "
            "gateway pass on every field of a request, or set target.url=null.",
        )
        # With a reasoning parser, vLLM holds a grammar back by itself, and does not say so.
        self._waits_for_reasoning = True
        return await self.complete(request, options)

    async def _answer(self, request: Request, options: DecodeOptions) -> Generation:
        async def write() -> Generation:
            room = request.longest_answer(options)
            if self._served.longest:
                room = max(1, min(room, self._served.longest - SPARE_TOKENS - len(request.input_ids)))
            return await Client.complete(self, replace(request, room=room), options)

        try:
            generation = await self._retrier.run(write, before=self._check_after_absence)
        except Refused as refusal:
            cure = CURES.get(refusal.status) or (
                "If that is too long for the server, set data.max_length to what it takes: records that do not fit "
                "are then left out, and counted. No saved answer is lost."
            )
            raise UserError(
                f"The server at target.url refused a prompt of {len(request.input_ids):,} tokens, with an answer of up "
                f"to {request.longest_answer(options):,} ({refusal}). {cure}"
            ) from None
        await self._check_after_absence()  # behind a gateway, the next server may have written it
        return generation

    def _grammar_fields(self, request: Request) -> dict[str, Any]:
        """A gateway hides which engine is behind it. Each ignores the other's spelling of a grammar."""
        fields: dict[str, Any] = {}
        for engine in SERVERS.values():
            if engine.server and request.grammar:
                fields |= pkgutil.resolve_name(engine.server).grammar_fields(request, {})
        return fields

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._target)

    def _follows_grammar(self, request: Request, generation: Generation) -> bool:
        if request.grammar is None:
            return True
        return all(map(self._compiler.matcher(request.grammar, request.thinking).advance, generation.output_ids))

    async def _check_after_absence(self) -> None:
        async with self._checking:
            while self._absences_checked < (absences := self._retrier.absences):
                try:
                    await self._find_target()
                except Unfit as error:
                    raise UserError(f"The server has changed, and none of its new answers is kept. {error}") from None
                self._absences_checked = absences

    async def _find_target(self) -> None:
        models = await self._candidates()
        if self._reference is None:
            passages = await write_passages(partial(self._greedy, models[0]), self._prompts)
            try:
                self._reference = Reference(self._target, passages)
            except NoReference as reason:
                self._reference = reason
                self._warn(f"The server's weights are not checked, as the target cannot run here ({reason}).")
            self._retrier.note_progress()
        if isinstance(self._reference, Reference):
            distances = {model: await self._reference.distance(partial(self._greedy, model)) for model in models}
            models = [min(models, key=lambda model: (distances[model].is_foreign, distances[model].shortfall))]
            self._judge(models[0], distances[models[0]])
        require(len(models) == 1, _choose_among(models))
        (model,) = models
        require(
            self._longest <= (model.longest or self._longest),
            f"The server at target.url takes {model.longest} tokens in a request, and a sample may have "
            f"{self._longest}. Lower data.max_length to that, or start the server with a longer context.",
        )
        self._served = model
        self._model = model.name

    def _judge(self, model: Served, distance: Distance) -> None:
        if distance.is_foreign:
            raise Unfit(
                f"{model.name} at target.url is another model than {self._target.source.name}: it has the same "
                f"tokenizer, and writes what the target would not. {SAME_MODEL}"
            )
        if distance.is_noticeable and not self._distance.is_noticeable:
            self._warn(
                f"{model.name} at target.url differs from {self._target.source.name} in {distance.share:.0%} of its "
                "tokens. A quantised copy may. If it is none, it is another fine-tune: stop, and mend target.path."
            )
        self._distance = distance

    async def _greedy(self, model: Served, prompt: list[int], tokens: int) -> list[int]:
        self._model = model.name
        written = await self._ask(partial(Client.complete, self, Request(prompt), DecodeOptions(tokens)))
        ids = written.output_ids
        if not 0 < len(ids) <= tokens or max(ids) >= self._target.vocab_size:
            raise Unfit(f"{model.name} at target.url writes tokens that the target cannot have written. {SAME_MODEL}")
        return ids

    async def _candidates(self) -> list[Served]:
        listed = await self._ask(self._listed)
        require(listed, f"The server at target.url lists no model. {CURES[HTTPStatus.NOT_FOUND]}")
        own_name = _short(self._target.source.name)
        chosen = [model for model in listed if model.name == (self._given_name or self._served.name)]
        require(chosen or not self._given_name, f"There is no model {self._given_name}. {_choose_among(listed)}")
        alike = [model for model in listed if own_name in (_short(model.name), _short(model.root))]
        distinct = list({model.root or model.name: model for model in reversed(chosen or alike or listed)}.values())
        require(len(distinct) <= MOST_MODELS, _choose_among(listed))
        found, errors = [], []
        for model in reversed(distinct):
            try:
                await self._check_tokenizer(model)
                found.append(model)
            except Unfit as error:
                errors.append(error)
        if not found:
            raise errors[0]
        return found

    async def _listed(self) -> list[Served]:
        reply = await self._api.models.with_raw_response.list()
        try:
            cards = json.loads(reply.text)["data"]
            return [Served(card["id"], card.get("root") or "", card.get("max_model_len")) for card in cards]
        except (ValueError, LookupError, TypeError):
            return []

    async def _check_tokenizer(self, model: Served) -> None:
        text, expected = self._vocabulary_sample
        read, written = await self._ask(partial(self._first_token, model, text))
        if not (read and written):
            raise Unfit(
                f"{model.name} at target.url gives no token ids. Use a recent SGLang or vLLM, and have any gateway "
                "pass on return_token_ids and the ids in the reply."
            )
        if read not in expected:
            raise Unfit(
                f"{model.name} at target.url has another tokenizer than {self._target.source.name}. {SAME_MODEL}"
            )

    @cached_property
    def _vocabulary_sample(self) -> tuple[str, list[list[int]]]:
        """Return a text from all over the vocabulary, and its ids with and without the tokens that open a prompt."""
        tokenizer = self._target.tokenizer()
        spread = np.linspace(0, len(tokenizer) - 1, SAMPLED_TOKENS, dtype=int).tolist()
        tokens = [*(token for token in spread if token not in tokenizer.added_tokens_decoder), *self._stop_ids]
        text = " ".join(str(tokenizer.decode([token])) for token in tokens)
        return text, [tokenizer.encode(text, add_special_tokens=opens) for opens in (True, False)]

    async def _first_token(self, model: Served, text: str) -> tuple[list[int], list[int]]:
        """Return the ids that the server read, and those that it wrote."""
        read: list[int] = []
        written: list[int] = []
        has_ended = False
        async with await self._api.completions.create(
            model=model.name, prompt=text, max_tokens=1, stream=True, extra_body={"return_token_ids": True}
        ) as chunks:
            async for chunk in chunks:
                for choice in chunk.choices:
                    read = getattr(choice, "prompt_token_ids", None) or read
                    written += getattr(choice, "token_ids", None) or []
                    has_ended |= choice.finish_reason in ("stop", "length")
        if not has_ended:
            raise BrokenStream("an answer was cut off")
        return read, written

    async def _ask(self, request: Callable[[], Awaitable[T]]) -> T:
        try:
            return await self._retrier.run(request)
        except Refused as refusal:
            cure = CURES.get(refusal.status) or "It must be SGLang or vLLM, and a gateway must pass requests on whole."
            raise Unfit(f"The server at target.url refused a request ({refusal}). {cure}") from None


def _short(name: str) -> str:
    return PurePosixPath(name).name.casefold()


def _choose_among(models: list[Served]) -> str:
    names = ", ".join(model.name for model in models[: 2 * MOST_MODELS])
    return f"Set target.served_name to the target's name among the models at target.url, such as {names}."

"""From records to the prompts that are decoded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from jobs.config.schema import DataSettings, DecodeSettings
from jobs.inputs.target import SPARE_POSITIONS
from jobs.reporting.console import warn
from pipeline.data.chat.answering import SHORTEST_ANSWER, next_prompt
from pipeline.data.chat.template import ChatFormat
from pipeline.data.conversations.outline import outline_of
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Conversation, Example
from pipeline.data.reading.recognising import has_prompt_columns, recognise
from pipeline.data.reading.records import Record
from pipeline.data.reading.sources import Source
from pipeline.data.reading.tally import NO_ROOM, Tally
from pipeline.data.sampling.split import Measured
from pipeline.decoding.grammar import GrammarCompiler
from pipeline.decoding.requests import DecodeOptions, Generation, Grammar, Request, seed_for
from pipeline.decoding.sampling import Sampling
from pipeline.errors import UserError, require
from pipeline.target.spec import TargetSpec


def decode_options(decode: DecodeSettings) -> DecodeOptions:
    return DecodeOptions(
        max_new_tokens=decode.max_new_tokens,
        sampling=Sampling(decode.temperature, decode.top_k, decode.top_p),
        batch_size=decode.batch_size,
        confidence_threshold=decode.confidence_threshold,
        mask_drafter=decode.mask_drafter,
    )


def _grammar_text(key: str, path: str) -> str:
    file = Path(path).expanduser()
    require(file.is_file(), f"decode.{key}: there is no file {path}. Give the file that holds it.")
    return file.read_text(encoding="utf-8-sig", errors="replace")


def _run_grammar(decode: DecodeSettings) -> Grammar | None:
    given = [value for value in (decode.json_schema, decode.regex, decode.ebnf) if value]
    require(len(given) < 2, "More than one of decode.json_schema, decode.regex and decode.ebnf is set. Keep one.")
    if decode.json_schema:
        return Grammar("json_schema", _grammar_text("json_schema", decode.json_schema))
    if decode.ebnf:
        return Grammar("ebnf", _grammar_text("ebnf", decode.ebnf))
    return Grammar("regex", decode.regex) if decode.regex else None


@dataclass(frozen=True)
class Prompt:
    where: str
    example: Example
    input_ids: list[int]
    grammar: Grammar | None


class PromptReader:
    """Reads records as prompts, and refuses what could not be decoded before any engine starts."""

    def __init__(
        self,
        data: DataSettings,
        decode: DecodeSettings,
        target: TargetSpec,
        seed: int,
        proposals: int = 0,
        date: str | None = None,
    ) -> None:
        self.chat = ChatFormat(target, data.template_options, date)
        self.longest = target.max_position_embeddings - proposals - SPARE_POSITIONS  # a prompt with its answer
        self._data = data
        self._seed = seed
        self._every_turn = decode.every_turn
        self._target = target
        self._conversations: dict[tuple[str, int], Conversation] = {}  # by their next request's place and seed
        self._compiler: GrammarCompiler | None = None
        self.grammar = _run_grammar(decode)
        self._check(self.grammar, "decode")

    def example_in(self, record: Record, is_data: bool = True) -> Example:
        """`data.columns` is meant for `data.path`. In other sources, it applies only where those columns exist."""
        columns = self._data.columns if is_data or has_prompt_columns(record, self._data.columns) else Columns()
        return recognise(record, columns, need_response=False)

    def prompt(self, example: Example, where: str) -> Prompt:
        input_ids = self.chat.prompt(example)
        if not self.fits(input_ids):
            raise SkipRecord(f"{NO_ROOM} in the target's {self.longest} positions")
        self._check(example.grammar, where)
        return Prompt(where, example, input_ids, example.grammar or self.grammar)

    def fits(self, input_ids: list[int]) -> bool:
        return len(input_ids) + SHORTEST_ANSWER <= self.longest

    def prompt_sets(
        self, sources: list[Source], limit: int | None = None, is_data: bool = True
    ) -> dict[str, list[Prompt]]:
        sets: dict[str, list[Prompt]] = {}
        for source in sources:
            tally = Tally()
            name = source.name if source.name not in sets else f"{source.name}-{len(sets) + 1}"
            sets[name] = list(islice(self._prompts(source, tally, is_data), limit))
            self.account(source, tally)
            if self._every_turn or (source.preset is not None and source.preset.every_turn):
                for request, prompt in zip(self.requests(sets[name]), sets[name], strict=True):
                    if isinstance(prompt.example, Conversation):
                        self._conversations[request.where, request.seed] = prompt.example
        return sets

    def request_sets(self, sets: dict[str, list[Prompt]]) -> dict[str, list[Request]]:
        return {name: self.requests(prompts) for name, prompts in sets.items()}

    def requests(self, prompts: list[Prompt]) -> list[Request]:
        return [self.request(one.input_ids, index, one.grammar, one.where) for index, one in enumerate(prompts)]

    def as_measured(self, sets: dict[str, list[Prompt]]) -> list[Measured]:
        def labels(example: Example) -> Collection[int]:
            outline = outline_of(example, self.chat)
            return outline.labels if outline else ()

        return [Measured(one.input_ids, labels(one.example)) for prompts in sets.values() for one in prompts]

    def next_turn(self, request: Request, generation: Generation) -> Request | None:
        """Return the request that follows this answer, where its conversation has another unanswered turn."""
        before = self._conversations.get((request.where, request.seed))
        if before is None or before.next_reply + 1 == len(before.messages):
            return None
        answered = self.chat.answered(before, generation)
        input_ids = next_prompt(self.chat, answered, answered.messages[before.next_reply], self.longest)
        if input_ids is None:
            return None
        seed = seed_for(request.seed, input_ids)
        following = replace(request, input_ids=input_ids, seed=seed, room=self.longest - len(input_ids))
        self._conversations[following.where, following.seed] = answered
        return following

    def request(self, input_ids: list[int], index: int, grammar: Grammar | None = None, where: str = "") -> Request:
        seed = seed_for(self._seed, index, input_ids)
        return Request(input_ids, seed, grammar or self.grammar, where, room=self.longest - len(input_ids))

    def account(self, source: Source, tally: Tally) -> None:
        tally.check(source.name, self._data.max_skipped)
        for line in tally.lines():
            warn(f"{source.name}: {line}")

    def _prompts(self, source: Source, tally: Tally, is_data: bool) -> Iterator[Prompt]:
        for record in source.records(self._data.columns):
            try:
                prompt = self.prompt(self.example_in(record, is_data), record.where)
            except SkipRecord as reason:
                tally.skip(record.where, str(reason))
                continue
            tally.kept += 1
            yield prompt

    def _check(self, grammar: Grammar | None, where: str) -> None:
        if grammar is not None:
            self._compiler = self._compiler or GrammarCompiler(self._target)
            try:
                self._compiler.matcher(grammar)
            except UserError as error:
                raise UserError(f"{where}: {error}") from error

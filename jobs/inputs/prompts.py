"""From records to the prompts that are decoded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from jobs.config.schema import DataSettings, DecodeSettings
from jobs.inputs.target import SPARE_POSITIONS
from jobs.reporting.console import warn
from pipeline.data.chat.answering import next_prompt, without_replies
from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Conversation, Example, has_prompt_columns, recognise
from pipeline.data.reading.sources import Source
from pipeline.data.reading.tally import Tally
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
        self._data = data
        self._seed = seed
        self._every_turn = decode.every_turn
        self._target = target
        self.max_prompt = target.max_position_embeddings - decode.max_new_tokens - proposals - SPARE_POSITIONS
        require(
            self.max_prompt > 0,
            f"decode.max_new_tokens={decode.max_new_tokens} leaves no room for a prompt in the target's "
            f"{target.max_position_embeddings} positions. Lower it.",
        )
        self._conversations: dict[tuple[str, int], Conversation] = {}  # by their next request's place and seed
        self._compiler: GrammarCompiler | None = None
        self.grammar = _run_grammar(decode)
        self._check(self.grammar, "decode")

    def prompts(self, source: Source, tally: Tally, every_turn: bool = False, is_data: bool = True) -> Iterator[Prompt]:
        """`data.columns` is meant for `data.path`. In other sources, it applies only where those columns exist."""
        for record in source.records(self._data.columns):
            columns = self._data.columns if is_data or has_prompt_columns(record, self._data.columns) else Columns()
            try:
                example = recognise(record, columns, need_response=False)
                example = without_replies(example) if every_turn else example
                input_ids = self.chat.prompt(example)
                if len(input_ids) > self.max_prompt:
                    raise SkipRecord(
                        f"has a prompt of more than the {self.max_prompt} tokens that leave room to answer"
                    )
            except SkipRecord as reason:
                tally.skip(record.where, str(reason))
                continue
            self._check(example.grammar, record.where)
            tally.kept += 1
            yield Prompt(record.where, example, input_ids, example.grammar or self.grammar)

    def request_sets(
        self, sources: list[Source], limit: int | None = None, is_data: bool = True
    ) -> dict[str, list[Request]]:
        sets: dict[str, list[Request]] = {}
        for source in sources:
            tally = Tally()
            prompts = list(islice(self.prompts(source, tally, is_data=is_data), limit))
            self.account(source, tally)
            name = source.name if source.name not in sets else f"{source.name}-{len(sets) + 1}"
            sets[name] = [
                self.request(prompt.input_ids, index, prompt.grammar, prompt.where)
                for index, prompt in enumerate(prompts)
            ]
            every_turn = self._every_turn or (source.preset is not None and source.preset.every_turn)
            for request, prompt in zip(sets[name], prompts, strict=True):
                if every_turn and isinstance(prompt.example, Conversation):
                    self._conversations[request.where, request.seed] = prompt.example
        return sets

    def next_turn(self, request: Request, generation: Generation) -> Request | None:
        """Return the request that follows this answer, where its conversation has another unanswered turn."""
        before = self._conversations.get((request.where, request.seed))
        if before is None or before.next_reply + 1 == len(before.messages):
            return None
        answered = self.chat.answered(before, generation)
        input_ids = next_prompt(self.chat, answered, answered.messages[before.next_reply], self.max_prompt)
        if input_ids is None:
            return None
        following = replace(request, input_ids=input_ids, seed=seed_for(request.seed, input_ids))
        self._conversations[following.where, following.seed] = answered
        return following

    def request(self, input_ids: list[int], index: int, grammar: Grammar | None = None, where: str = "") -> Request:
        return Request(input_ids, seed_for(self._seed, index, input_ids), grammar or self.grammar, where)

    def account(self, source: Source, tally: Tally) -> None:
        tally.check(source.name, self._data.max_skipped)
        for line in tally.lines():
            warn(f"{source.name}: {line}")

    def _check(self, grammar: Grammar | None, where: str) -> None:
        if grammar is not None:
            self._compiler = self._compiler or GrammarCompiler(self._target)
            try:
                self._compiler.matcher(grammar)
            except UserError as error:
                raise UserError(f"{where}: {error}") from error

"""The dialogues that are under way on one engine or server."""

from typing import Any, Protocol

from pipeline.data.chat.answering import Dialogue, Question
from pipeline.data.chat.template import ChatFormat
from pipeline.data.chat.thinking import ThinkingFinder
from pipeline.decoding.requests import DecodeOptions, Generation, Request

Records = dict[str, dict[str, Any]]  # by their questions' keys


class Writer(Protocol):
    def submit(self, key: str, request: Request, options: DecodeOptions) -> None: ...

    def collect(self) -> dict[str, Generation]: ...


class Dialogues:
    def __init__(self, chat: ChatFormat, thinking: ThinkingFinder) -> None:
        self._chat = chat
        self._thinking = thinking
        self._open: dict[str, Dialogue] = {}

    def __len__(self) -> int:
        return len(self._open)

    def begin(self, writer: Writer, question: Question, options: DecodeOptions, seed: int, longest: int) -> None:
        """Ask the question, unless it is already under way."""
        if question.key not in self._open:
            self._open[question.key] = Dialogue(question, self._chat, seed, longest)
            self._ask(writer, question.key, options)

    def advance(self, writer: Writer, options: DecodeOptions) -> Records:
        """Take the replies that are ready and ask for the turns after them. Return the dialogues that are over."""
        records = {}
        for key, generation in writer.collect().items():
            self._open[key].take(generation)
            if self._open[key].is_over:
                records[key] = self._open.pop(key).record
            else:
                self._ask(writer, key, options)
        return records

    def _ask(self, writer: Writer, key: str, options: DecodeOptions) -> None:
        writer.submit(key, self._thinking.marked(self._open[key].request()), options)

"""Have the target write the replies of a conversation, turn by turn."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

from pipeline.data.chat.template import ChatFormat
from pipeline.data.conversations.outline import reply_places
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Conversation, Example
from pipeline.data.reading.messages import Message
from pipeline.decoding.requests import Generation, Grammar, Request, seed_for
from pipeline.files import digest
from pipeline.masking import storable

SHORTEST_ANSWER = 2  # tokens, that a prompt must leave room for


@dataclass(frozen=True)
class Question:
    key: str  # stands for the record's content, not its place, and seeds its sampling
    example: Example
    grammar: Grammar | None


def content_key(example: Example) -> str:
    """Return the name of the example's answers in a journal, so it has to stay the same in every version."""
    unkeyed = ("sampling", "refusable", "is_chat", "reply", "truncated")
    fields = {name: value for name, value in asdict(example).items() if name not in unkeyed}
    if not fields.get("request_options"):
        fields.pop("request_options", None)
    return digest(fields)[:24]


def _is_for_the_target(messages: list[Message], index: int) -> bool:
    """Tell whether the target should write this message anew.

    A reply of weight 0 is kept. So is a tool call whose result follows, since a new call would not match that result.
    """
    message = messages[index]
    if message["role"] != "assistant":
        return False
    if message["content"] is None or index + 1 == len(messages):
        return True
    return messages[index + 1]["role"] != "tool" and message.get("weight") != 0


def without_replies(example: Example, kept_turns: Collection[int] = ()) -> Example:
    if not isinstance(example, Conversation):
        return example
    messages = list(example.messages)
    for turn, place in enumerate(reply_places(example)):
        if turn not in kept_turns and _is_for_the_target(example.messages, place):
            messages[place] = {"role": "assistant", "content": None}
    return replace(example, messages=messages, tokenizer=None, template_options=None)


def next_prompt(chat: ChatFormat, answered: Conversation, reply: Message, longest: int) -> list[int] | None:
    """Return the prompt of the turn after `reply`, or None if the conversation cannot go on."""
    is_over = all(message["content"] is not None for message in answered.messages)
    if is_over or chat.calls_a_tool(answered, reply["content"]):  # nobody is there to run the tool
        return None
    try:
        prompt = chat.prompt(answered)
    except SkipRecord:
        return None
    return prompt if len(prompt) + SHORTEST_ANSWER <= longest else None


class Dialogue:
    """A question on its way to a record for training. No prompt with its answer has more than `longest` tokens."""

    def __init__(self, question: Question, chat: ChatFormat, seed: int, longest: int) -> None:
        self.key = question.key
        self.record: dict[str, Any] = {}
        self._grammar = question.grammar
        self._example = question.example
        self._is_cut = False
        self._chat = chat
        self._seed = seed
        self._longest = longest
        self._prompt: list[int] | None = chat.prompt(question.example)

    @property
    def is_over(self) -> bool:
        return self._prompt is None

    def request(self) -> Request:
        assert self._prompt is not None
        length = len(self._prompt)
        return Request(self._prompt, seed_for(self._seed, self.key, length), self._grammar, room=self._longest - length)

    def take(self, generation: Generation) -> None:
        prompt = self.request().input_ids
        is_cut = self._is_cut = self._is_cut or not generation.finished
        self._prompt = None
        if not isinstance(self._example, Conversation):
            mask = [0] * len(prompt) + [1] * len(generation.output_ids)
            self.record = {"input_ids": prompt + generation.output_ids, "loss_mask": mask, "truncated": is_cut}
            return
        index = self._example.next_reply
        answered = self._example = self._chat.answered(self._example, generation)
        self.record = {
            "messages": answered.messages[: index + 1],
            **replace(answered, template_options=storable(self._chat.options)).json_columns(),
            "tokenizer": self._chat.vocabulary_fingerprint,
            "truncated": is_cut or index + 1 < len(answered.messages),
        }
        self._prompt = next_prompt(self._chat, answered, answered.messages[index], self._longest)

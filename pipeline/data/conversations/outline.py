"""A chat as a few digests for each turn, so that millions can be compared in memory."""

import hashlib
import json
import re
from dataclasses import dataclass, replace
from itertools import cycle
from typing import NamedTuple

from pipeline.data.chat.conventions import Conventions
from pipeline.data.chat.reasoning import USUAL, Reasoning
from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.examples import Completion, Conversation, Example
from pipeline.data.reading.messages import Message
from pipeline.data.reading.records import Record

LONG_REPLY = 40  # characters, from which a reply can be known by its words alone
# Where `regenerate` names a record's conversation, if its messages no longer show it.
JOINED_TO = "joined_to"


class Turn(NamedTuple):
    """A reply and what it follows."""

    prompt: int  # all messages before the reply but the system's, which often hold the time
    with_system: int
    question: int  # the user's since the last reply
    request: int  # the user's and the tools' since the last reply
    reply: int  # as a client sends it back: without reasoning or the ids of calls
    reasoning: int  # 0 without any
    is_long: int
    is_context: int  # it has the weight 0


@dataclass(frozen=True)
class Outline:
    turns: list[Turn]
    last_prompt: int  # with system messages, tools and options
    whole: int | None  # the same, with the last reply as it was written. None if that is unanswered.
    joined_to: int | None = None

    @property
    def labels(self) -> set[int]:
        """All that its conversation could be known by."""
        return {label for turn in self.turns for label in (turn.prompt, turn.with_system)}


def outline_of(example: Example, chat: ChatFormat, record: Record | None = None) -> Outline | None:
    """Return None for tokens and plain text, unless they say which conversation they are of."""
    joined_to = joined_to_in(record)
    if isinstance(example, Completion):
        example = _as_chat(example, chat.conventions)
    if isinstance(example, Conversation):
        return _outline(example, chat, joined_to)
    if joined_to is None:
        return None
    own = _short_digest(example)
    return Outline([Turn(own, own, own, own, own, 0, 0, 0)], own, own, joined_to)


def _outline(example: Conversation, chat: ChatFormat, joined_to: int | None) -> Outline:
    reasoning_tags = [tags for tags in (chat.conventions.reasoning, USUAL) if tags]
    system = _short_digest([message["content"] for message in example.messages if message["role"] == "system"])
    turns = []
    history = 0
    since_reply: list[tuple[str, str]] = []
    for message in example.messages:
        if message["role"] == "assistant":
            request = _short_digest(since_reply)
            prompt = _short_digest([history, request])
            thoughts, words = _parted(message, reasoning_tags)
            question = _short_digest([text for role, text in since_reply if role == "user"])
            reply = _short_digest(words)
            reasoning = _short_digest(thoughts) if thoughts else 0
            marks = (len(words) >= LONG_REPLY, message.get("weight") == 0)
            turns.append(Turn(prompt, _short_digest([prompt, system]), question, request, reply, reasoning, *marks))
            history = _short_digest([prompt, reply])
            since_reply = []
        elif message["role"] != "system":
            since_reply.append((message["role"], message["content"].strip()))

    last_prompt = _short_digest([turns[-1].with_system, example.tools, example.request_options, example.grammar])
    whole = None if example.messages[-1]["content"] is None else _short_digest([last_prompt, turns[-1]])
    return Outline(turns, last_prompt, whole, joined_to)


def reply_places(example: Conversation) -> list[int]:
    return [place for place, message in enumerate(example.messages) if message["role"] == "assistant"]


def as_context(example: Conversation, turns: list[int]) -> Conversation:
    """Give the replies of these turns the weight 0."""
    places = reply_places(example)
    messages = list(example.messages)
    for place in (places[turn] for turn in turns):
        if messages[place]["content"] is not None:
            messages[place] = {**messages[place], "weight": 0}
    return replace(example, messages=messages)


def _as_chat(completion: Completion, conventions: Conventions) -> Conversation:
    """Part a prompt that has been through the template where its replies begin and end."""
    header = conventions.header
    first, *pieces = completion.text.split(header) if header and conventions.stop else [completion.text]
    texts = [first]
    for piece in pieces[:-1]:  # the last is what the prompt opens its reply with
        reply, _, following = piece.partition(str(conventions.stop))
        texts += [reply, following]
    turns = zip(cycle(("user", "assistant")), [*texts, completion.reply])
    return Conversation([{"role": role, "content": text} for role, text in turns], grammar=completion.grammar)


def _parted(reply: Message, reasoning_tags: list[Reasoning]) -> tuple[str, str]:
    """Return the reply's reasoning, and its words with its calls."""
    reasoning, text = reply.get("reasoning_content", ""), reply["content"] or ""
    for tags in reasoning_tags:
        if tags.closing_tag in text:
            reasoning, text = tags.split(text, is_open=True, is_cut=False) or (reasoning, text)
    calls = [json.dumps(call["function"], sort_keys=True, default=str) for call in reply.get("tool_calls", [])]
    return reasoning.strip(), "".join([text.strip(), *calls])


def joined_to_in(record: Record | None) -> int | None:
    label = record.value.get(JOINED_TO) if record and isinstance(record.value, dict) else None
    return int(label, 16) if re.fullmatch("[0-9a-f]{16}", str(label)) and isinstance(label, str) else None


def _short_digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(value, default=str).encode(), digest_size=8).digest())

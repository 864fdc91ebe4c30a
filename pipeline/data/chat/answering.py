"""Have the target write the replies of a batch of conversations, turn by turn."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.examples import Conversation, Example
from pipeline.data.reading.messages import Message, SkipRecord
from pipeline.decoding.requests import Generation, Grammar, Request, seed_for


@dataclass(frozen=True)
class Question:
    key: str  # stands for the row's content, not its place, and seeds its sampling
    example: Example
    grammar: Grammar | None


def _is_for_the_target(messages: list[Message], index: int) -> bool:
    """A tool call whose result follows is kept: a new call would not match that result."""
    followed_by_tool = index + 1 < len(messages) and messages[index + 1]["role"] == "tool"
    return messages[index]["role"] == "assistant" and not (followed_by_tool and messages[index]["content"] is not None)


def without_replies(example: Example) -> Example:
    if not isinstance(example, Conversation):
        return example
    blank = {"role": "assistant", "content": None}
    messages = [blank if _is_for_the_target(example.messages, i) else turn for i, turn in enumerate(example.messages)]
    return replace(example, messages=messages, tokenizer=None, template_options=None)


def answer(
    questions: list[Question],
    chat: ChatFormat,
    generate: Callable[[list[Request]], list[Generation]],
    seed: int,
    max_prompt: int,
) -> list[dict[str, Any]]:
    """Rows ready for training. A conversation ends early at a reply that is cut off, or when it no longer fits."""
    examples = [question.example for question in questions]
    rows: list[dict[str, Any]] = [{} for _ in questions]
    waiting = {index: chat.prompt(example) for index, example in enumerate(examples)}
    while waiting:
        requests = [
            Request(prompt, seed_for(seed, questions[index].key, len(prompt)), questions[index].grammar)
            for index, prompt in waiting.items()
        ]
        asked = waiting
        waiting = {}
        for (index, prompt), generation in zip(asked.items(), generate(requests), strict=True):
            example = examples[index]
            ids = generation.output_ids
            cut = not generation.finished
            if not isinstance(example, Conversation):
                rows[index] = {
                    "input_ids": prompt + ids,
                    "loss_mask": [0] * len(prompt) + [1] * len(ids),
                    "truncated": cut,
                }
                continue
            turn = next(i for i, message in enumerate(example.messages) if message["content"] is None)
            reply = {"role": "assistant", "content": chat.text(ids), "token_ids": ids, "truncated": cut}
            messages = [*example.messages[:turn], reply, *example.messages[turn + 1 :]]
            examples[index] = replace(example, messages=messages)
            rows[index] = {
                "messages": messages[: turn + 1],
                **({"tools": json.dumps(example.tools, ensure_ascii=False)} if example.tools else {}),
                "tokenizer": chat.vocabulary_fingerprint,
                **({"template_options": json.dumps(chat.options)} if chat.options else {}),
                "truncated": cut or turn + 1 < len(messages),
            }
            if turn + 1 < len(messages) and not cut:
                try:
                    if len(next_prompt := chat.prompt(examples[index])) <= max_prompt:
                        waiting[index] = next_prompt
                except SkipRecord:
                    continue  # the template refuses the next turn; the row stays marked as truncated
    return rows

"""An example is a record in one of the three forms that can be tokenised: a conversation, tokens or text."""

import json
from dataclasses import dataclass, field
from typing import Any

from pipeline.data.reading.messages import Message
from pipeline.data.reading.tools import Tools
from pipeline.decoding.requests import Grammar


@dataclass(frozen=True)
class _Logged:
    # The options that its request set, of those that an engine may refuse. None if it is no logged request.
    refusable: tuple[str, ...] | None = field(default=None, compare=False, kw_only=True)


@dataclass(frozen=True)
class Conversation(_Logged):
    messages: list[Message]  # an assistant message whose content is None is yet to be answered
    tools: Tools = None
    grammar: Grammar | None = None
    tokenizer: str | None = None  # the fingerprint of the tokenizer that any stored token ids belong to
    template_options: dict[str, Any] | None = None  # the settings that their prompts were made with
    request_options: dict[str, Any] | None = None  # for the template, from the request itself
    sampling: dict[str, float] | None = None  # the temperature, top_p and top_k that were logged
    is_chat: bool = field(default=False, compare=False)  # it came with roles, and not as a pair of texts

    @property
    def next_reply(self) -> int:
        """The place of the first unanswered reply, or else of the last one."""
        unanswered = (index for index, message in enumerate(self.messages) if message["content"] is None)
        return next(unanswered, len(self.messages) - 1)

    def json_columns(self) -> dict[str, str]:
        """Return the tools and the template's options as `regenerate` stores them, which is as JSON text."""
        columns = {
            "tools": self.tools,
            "template_options": self.template_options,
            "chat_template_kwargs": self.request_options,
        }
        return {name: json.dumps(value, ensure_ascii=False, default=str) for name, value in columns.items() if value}


@dataclass(frozen=True)
class Tokens(_Logged):
    input_ids: list[int]
    loss_mask: list[int] | None = None
    grammar: Grammar | None = None


@dataclass(frozen=True)
class Document(_Logged):
    text: str
    grammar: Grammar | None = None


@dataclass(frozen=True)
class Completion(Document):
    """Its text is a prompt as the model was given it, which no template is applied to."""

    reply: str | None = None
    truncated: bool = False
    sampling: dict[str, float] | None = None


Example = Conversation | Tokens | Document

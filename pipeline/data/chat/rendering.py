"""Messages to text to tokens, as a server does it."""

import datetime
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from pipeline.data.reading.content import SkipRecord, text_of
from pipeline.data.reading.messages import Message
from pipeline.data.reading.tools import Tools
from pipeline.errors import first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def today() -> str:
    return datetime.date.today().isoformat()


def as_parts(texts: list[str]) -> list[dict[str, str]]:
    return [{"type": "text", "text": text} for text in texts]


@dataclass(frozen=True)
class Template:
    tokenizer: "PreTrainedTokenizerBase"
    options: dict[str, Any]
    date: str  # for templates that write today's
    part_separator: str  # what the server puts between a message's text parts
    takes_parts: bool = False  # the template loops over them, so a server leaves them to it
    reasoning_key: str | None = None  # where this template looks for a message's reasoning

    def render(self, messages: list[Message], tools: Tools = None, for_reply: bool = False) -> str:
        messages = [self._as_served(message) for message in messages]
        if not self.tokenizer.chat_template:
            text = "\n".join(text_of(message["content"]) for message in messages)
            return text + "\n" if for_reply else text
        options = {"strftime_now": datetime.datetime.fromisoformat(self.date).strftime, **self.options}
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=for_reply,
                tokenize=False,
                **options,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise SkipRecord(f"is refused by the chat template ({first_line(error)[:100]})") from error

    def encode(self, text: str, opening: bool = True) -> list[int]:
        # A template writes its own opening tokens.
        return self.tokenizer.encode(text_of(text), add_special_tokens=opening and not self.tokenizer.chat_template)

    def encode_after(self, lead: str, lead_ids: list[int], text: str) -> list[int]:
        """Encode text that follows `lead`. Some tokenizers spell a word differently at the start of a text."""
        joined = self.encode(lead + text)
        return joined[len(lead_ids) :] if joined[: len(lead_ids)] == lead_ids else self.encode(text, opening=False)

    def _as_served(self, message: Message) -> Message:
        if "parts" in message:
            message = dict(message)
            texts = message.pop("parts")
            is_left = self.takes_parts and message["role"] != "tool"
            message["content"] = as_parts(texts) if is_left else self.part_separator.join(texts)
        if self.reasoning_key is None or "reasoning_content" not in message:
            return message
        return {**message, self.reasoning_key: message["reasoning_content"]}

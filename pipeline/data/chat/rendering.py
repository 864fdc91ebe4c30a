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


@dataclass(frozen=True)
class Template:
    tokenizer: "PreTrainedTokenizerBase"
    options: dict[str, Any]
    date: str  # for templates that write today's
    reasoning_key: str | None = None  # where this template looks for a message's reasoning

    def render(self, messages: list[Message], tools: Tools = None, for_reply: bool = False) -> str:
        if not self.tokenizer.chat_template:
            text = "\n".join(text_of(message["content"]) for message in messages)
            return text + "\n" if for_reply else text
        options = {"strftime_now": datetime.datetime.fromisoformat(self.date).strftime, **self.options}
        try:
            return self.tokenizer.apply_chat_template(
                [self._with_own_key(message) for message in messages],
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

    def _with_own_key(self, message: Message) -> Message:
        if self.reasoning_key is None or "reasoning_content" not in message:
            return message
        return {**message, self.reasoning_key: message["reasoning_content"]}

"""Examples -> tokens and loss masks, by the target's own chat template.

Each reply is placed after the very tokens that a server would build as its prompt. Nothing searches the text for
headers, so generation tags are not needed and a user who quotes a header changes nothing.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from pipeline.data.reading.examples import Conversation, Document, Example, Tokens
from pipeline.data.reading.messages import Message, SkipRecord, text_of
from pipeline.errors import first_line, require
from pipeline.files import digest
from pipeline.target.spec import TargetSpec

PLACEHOLDER = "\ue000"  # a private-use character, which no reply starts with
NO_REPLY = "has a prompt but no reply; `blockdraft regenerate` makes the target answer it"


@dataclass
class Sample:
    input_ids: list[int]
    supervised: list[bool]


class ChatFormat:
    def __init__(self, target: TargetSpec, template_options: dict[str, Any] | None = None) -> None:
        self.tokenizer = target.tokenizer()
        self._target = target
        self.options = template_options or {}

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """Says whether stored token ids mean the same to this tokenizer."""
        return digest(self.tokenizer.get_vocab())[:16]

    def fingerprint(self) -> str:
        """Changes whenever the tokens or masks of some example might."""
        tokenizer = self.tokenizer
        target = self._target
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else self.vocabulary_fingerprint
        special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        return digest([rules, special, tokenizer.chat_template, self.options, target.stop_ids, target.vocab_size])

    def prompt(self, example: Example) -> list[int]:
        """What the target is given to produce the first unanswered reply, or else the last one."""
        if isinstance(example, Tokens):
            mask = example.loss_mask or []
            ids = example.input_ids[: max(1, mask.index(1))] if 1 in mask else example.input_ids
        elif isinstance(example, Document):
            ids = self.tokenizer.encode(example.text)
        else:
            messages = example.messages
            reply = next((i for i, message in enumerate(messages) if message["content"] is None), len(messages) - 1)
            ids = self._encode(self._render(example, messages[:reply], for_reply=True))
        if not ids:
            raise SkipRecord("has an empty prompt")
        return self._checked(ids)

    def samples(self, example: Example) -> list[Sample]:
        """One sample, or several where the template rewrites earlier turns."""
        if isinstance(example, Tokens):
            if example.loss_mask is None:
                raise SkipRecord(NO_REPLY.replace("a prompt but no reply", "input_ids but no loss_mask"))
            return [Sample(self._checked(example.input_ids), list(map(bool, example.loss_mask)))]
        if isinstance(example, Document):
            ids = self._checked(self.tokenizer.encode(example.text))
            return [Sample(ids, [True] * len(ids))]
        samples: list[Sample] = []
        for index, message in enumerate(example.messages):
            if message["content"] is None:
                if samples and index + 1 < len(example.messages):
                    raise SkipRecord("has an empty reply before its last turn")
                break
            if message["role"] != "assistant":
                continue
            prompt, reply = self._turn(example, index)
            if not samples or prompt[: len(samples[-1].input_ids)] != samples[-1].input_ids:
                samples.append(Sample([], []))
            sample = samples[-1]
            sample.supervised += [False] * (len(prompt) - len(sample.input_ids)) + [True] * len(reply)
            sample.input_ids = self._checked(prompt + reply)
        if not samples:
            raise SkipRecord(NO_REPLY)
        return samples

    def text(self, output_ids: list[int]) -> str:
        """A generated reply without its terminator."""
        ended = output_ids and output_ids[-1] in self._target.stop_ids
        return self.tokenizer.decode(output_ids[:-1] if ended else output_ids)

    def _turn(self, example: Conversation, index: int) -> tuple[list[int], list[int]]:
        message = example.messages[index]
        prompt_text = self._render(example, example.messages[:index], for_reply=True)
        prompt = self._encode(prompt_text)
        if self._has_own_tokens(example, message):
            return prompt, message["token_ids"]
        text = self._reply_text(example, index, prompt_text)
        # Some tokenizers spell a text's first word differently from the same word further on.
        joined = self._encode(prompt_text + text)
        reply = joined[len(prompt) :] if joined[: len(prompt)] == prompt else self._encode(text, opening=False)
        ends = [i for i, token in enumerate(reply) if token in self._target.stop_ids]
        if not ends and not self.tokenizer.chat_template and self.tokenizer.eos_token_id is not None:
            reply, ends = [*reply, self.tokenizer.eos_token_id], [len(reply)]
        return prompt, reply[: ends[-1] + (not message.get("truncated"))] if ends else reply

    def _has_own_tokens(self, example: Conversation, message: Message) -> bool:
        """Whether this tokenizer's `regenerate` wrote the reply, and nobody has edited its text since."""
        if not isinstance(message.get("token_ids"), list) or example.tokenizer != self.vocabulary_fingerprint:
            return False
        require(
            (example.template_options or {}) == self.options,
            f"The answers were regenerated with data.template_options={example.template_options or {}}, and it is now "
            f"{self.options}. They would follow the wrong prompts. Use the same options, or regenerate them.",
        )
        return self.text(self._checked(message["token_ids"])) == message["content"]

    def _reply_text(self, example: Conversation, index: int, prompt_text: str) -> str:
        earlier = example.messages[:index]
        message = example.messages[index]
        whole = self._render(example, [*earlier, message])
        if whole.startswith(prompt_text):
            return whole[len(prompt_text) :]
        # The prompt may close the reasoning before it starts, as it does with thinking switched off.
        bare = {**message, "content": re.sub(r"(?s)^.*</think>\n*", "", message["content"])}
        bare.pop("reasoning_content", None)
        plain = self._render(example, [*earlier, bare])
        if plain.startswith(prompt_text):
            return plain[len(prompt_text) :]
        # The template writes the history differently once a reply follows it. The reply starts where two replies part.
        other = self._render(example, [*earlier, {"role": "assistant", "content": PLACEHOLDER}])
        if PLACEHOLDER not in other:
            raise SkipRecord("has a reply that the chat template leaves out")
        start = next((i for i, (a, b) in enumerate(zip(plain, other, strict=False)) if a != b), len(plain))
        if plain[:start].rstrip()[-1:] == prompt_text[-1:]:
            start = len(plain[:start].rstrip())  # white space after the header is the reply's, as the prompt lacks it
        text = plain[start:]
        if prompt_text.rstrip().endswith("<think>") and "</think>" not in text:
            # The prompt opens the reasoning, and the template drops it from finished replies.
            inline = message["content"].rpartition("</think>")[0].removeprefix("<think>")
            text = f"{(message.get('reasoning_content') or inline).strip()}\n</think>\n\n{text.lstrip()}"
        return text

    def _render(self, example: Conversation, messages: list[Message], for_reply: bool = False) -> str:
        if not self.tokenizer.chat_template:
            return "\n".join([message["content"] for message in messages] + [""] * for_reply)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=example.tools, add_generation_prompt=for_reply, tokenize=False, **self.options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise SkipRecord(f"is refused by the chat template ({first_line(error)[:100]})") from error

    def _encode(self, text: str, opening: bool = True) -> list[int]:
        # A template writes its own opening tokens.
        return self.tokenizer.encode(text_of(text), add_special_tokens=opening and not self.tokenizer.chat_template)

    def _checked(self, ids: list[int]) -> list[int]:
        if not all(type(token) is int and 0 <= token < self._target.vocab_size for token in ids):
            raise SkipRecord(f"has a token id outside the target's vocabulary of {self._target.vocab_size}")
        return ids

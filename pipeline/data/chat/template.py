"""Examples to tokens and loss masks, by the target's own chat template."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from pipeline.data.chat.conventions import Conventions
from pipeline.data.chat.rendering import Template, today
from pipeline.data.chat.replies import Replies
from pipeline.data.chat.turns import Sample, Turns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Completion, Conversation, Document, Example, Tokens
from pipeline.decoding.requests import Generation
from pipeline.errors import require
from pipeline.files import digest
from pipeline.masking import are_stored_as, without_secrets
from pipeline.target.spec import TargetSpec

CURE = "`blockdraft regenerate` makes the target answer it"


class ChatFormat:
    def __init__(
        self, target: TargetSpec, template_options: dict[str, Any] | None = None, date: str | None = None
    ) -> None:
        self.tokenizer, self._rules = target.loaded_tokenizer()
        self.options = template_options or {}
        self.date = date or today()
        self._target = target
        self._replies_with: Callable[[str], Replies] = lru_cache(64)(self._probe)

    @property
    def conventions(self) -> Conventions:
        return self._replies_with("{}").conventions

    @property
    def is_dated(self) -> bool:
        return "strftime_now" in str(self.tokenizer.chat_template)

    @cached_property
    def vocabulary_fingerprint(self) -> str:
        """Says whether stored token ids mean the same to this tokenizer."""
        return digest(self.tokenizer.get_vocab())[:16]

    def fingerprint(self, template: object = None) -> str:
        """Return a digest of the tokenizer, the template and its options. Journals store it."""
        tokenizer = self.tokenizer
        target = self._target
        rules = self._rules or self.vocabulary_fingerprint
        special = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        return digest(
            [rules, special, template or tokenizer.chat_template, self.options, target.stop_ids, target.vocab_size]
        )

    def prompt(self, example: Example) -> list[int]:
        """Return what the target is given to produce the first unanswered reply, or else the last one."""
        if isinstance(example, Tokens):
            mask = example.loss_mask or []
            ids = example.input_ids[: max(1, mask.index(1))] if 1 in mask else example.input_ids
        elif isinstance(example, Completion):
            ids = self._given(example.text)
        elif isinstance(example, Document):
            ids = self.tokenizer.encode(example.text)
        else:
            replies = self._replies(example)
            context = replies.context(example.messages[: example.next_reply], example.tools)
            ids = replies.template.encode(context.prompt)
        if not ids:
            raise SkipRecord("has an empty prompt")
        return self._checked(ids)

    def samples(self, example: Example, limit: float = math.inf, last_turn_only: bool = False) -> list[Sample]:
        """Return one sample, or several where the template rewrites earlier turns."""
        if isinstance(example, Tokens):
            if example.loss_mask is None:
                raise SkipRecord(f"has input_ids but no loss_mask or labels; {CURE}")
            return [Sample(self._checked(example.input_ids), [bool(mark) for mark in example.loss_mask])]
        if isinstance(example, Completion):
            return [self._completed(example)]
        if isinstance(example, Document):
            ids = self._checked(self.tokenizer.encode(example.text))
            return [Sample(ids, [True] * len(ids))]
        turns = self.turns(example, limit, last_turn_only)
        samples = turns.samples()
        for sample in samples:
            self._checked(sample.input_ids)
        return samples

    def turns(self, chat: Conversation, limit: float = math.inf, last_turn_only: bool = False) -> Turns:
        trained = _trained_replies(chat)
        stored = [message["token_ids"] for message in chat.messages if isinstance(message.get("token_ids"), list)]
        same_tokenizer = bool(stored) and chat.tokenizer == self.vocabulary_fingerprint
        if same_tokenizer:
            require(
                are_stored_as(self.options, chat.template_options or {}),
                "The answers were regenerated with data.template_options="
                f"{without_secrets(chat.template_options or {})}, and it is now {self.options}. "
                "They would follow the wrong prompts. Use the same options, or regenerate them.",
            )
            for ids in stored:
                self._checked(ids)
        if last_turn_only:
            trained = trained[-1:]
        return Turns(self._replies(chat), self._target.stop_ids, chat, trained, same_tokenizer, limit)

    def text(self, output_ids: list[int]) -> str:
        """Return a generated reply without its terminator."""
        ended = output_ids and output_ids[-1] in self._target.stop_ids
        return self.tokenizer.decode(output_ids[:-1] if ended else output_ids)

    def answered(self, chat: Conversation, generation: Generation) -> Conversation:
        """Return the conversation with its next reply filled in, as a server would hand that to its client."""
        index = chat.next_reply
        replies = self._replies(chat)
        prompt = replies.context(chat.messages[:index], chat.tools).prompt
        is_cut = not generation.finished
        reply = replies.read(self.text(generation.output_ids), prompt, is_cut)
        reply |= {"token_ids": generation.output_ids, "truncated": is_cut}
        return replace(chat, messages=[*chat.messages[:index], reply, *chat.messages[index + 1 :]])

    def calls_a_tool(self, chat: Conversation, generated_content: str) -> bool:
        opener = self._replies(chat).conventions.call_opener
        return bool(chat.tools and opener and opener in generated_content)

    def _given(self, prompt: str) -> list[int]:
        """Encode a raw prompt. A server adds the opening tokens, unless the prompt has them already."""
        has_them = self.conventions.is_templated(prompt) or prompt.startswith(self.tokenizer.bos_token or ())
        return self.tokenizer.encode(prompt, add_special_tokens=not has_them)

    def _completed(self, completion: Completion) -> Sample:
        if not completion.reply:
            raise SkipRecord(f"has a prompt but no reply; {CURE}")
        template = self._replies_with("{}").template
        reply = template.encode_after(completion.text, template.encode(completion.text), completion.reply)
        if not completion.truncated and not set(reply[-1:]) & set(self._target.stop_ids):
            is_chat = self.conventions.is_templated(completion.text)
            stop = self.conventions.stop if is_chat else self.tokenizer.eos_token
            reply += template.encode(stop or "", opening=False)
        prompt = self.prompt(completion)
        return Sample(prompt + self._checked(reply), [False] * len(prompt) + [True] * len(reply))

    def _replies(self, chat: Conversation) -> Replies:
        require(
            self.tokenizer.chat_template or not (chat.is_chat or chat.tools or len(chat.messages) > 2),
            f"The data has chats, and {self._target.path} has no chat template to write their roles with. Give a "
            "target that has one (in chat_template.jinja), or give the data as text, as pairs or as tokens.",
        )
        return self._replies_with(json.dumps(chat.request_options or {}, sort_keys=True, default=str))

    def _probe(self, request_options: str) -> Replies:
        options = {**self.options, **json.loads(request_options)}
        return Replies(Template(self.tokenizer, options, self.date, self._target.part_separator), self._target.stop_ids)

    def _checked(self, ids: list[int]) -> list[int]:
        if not all(type(token) is int and 0 <= token < self._target.vocab_size for token in ids):
            raise SkipRecord(f"has a token id outside the target's vocabulary of {self._target.vocab_size}")
        return ids


def _trained_replies(chat: Conversation) -> list[int]:
    messages = chat.messages
    end = chat.next_reply if messages[chat.next_reply]["content"] is None else len(messages)
    replies = [index for index in range(end) if messages[index]["role"] == "assistant"]
    if not replies:
        raise SkipRecord(f"has a prompt but no reply; {CURE}")
    if end + 1 < len(messages):
        raise SkipRecord("has an empty reply before its last turn")
    trained = [index for index in replies if messages[index].get("weight") != 0]
    if not trained:
        raise SkipRecord("has only replies of weight 0")
    return trained

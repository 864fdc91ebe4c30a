"""Recognise what a record holds, and bring it into one of three forms."""

import json
import re
from dataclasses import dataclass
from typing import Any

from pipeline.data.reading.columns import (
    CHOSEN_COLUMNS,
    MEDIA_COLUMNS,
    MESSAGE_COLUMNS,
    PROMPT_COLUMNS,
    RESPONSE_COLUMNS,
    Columns,
    column_name,
)
from pipeline.data.reading.content import Fields, SkipRecord, at_path, fields_of, first_of, structured, text_of
from pipeline.data.reading.logs import as_chat
from pipeline.data.reading.messages import Message, read_messages
from pipeline.data.reading.records import Record
from pipeline.data.reading.tools import Tools, read_tools
from pipeline.decoding.requests import Grammar
from pipeline.errors import UserError

IGNORED_LABEL = -100
# Arguments of apply_chat_template itself, which a record must not set.
NOT_OPTIONS = {"chat_template", "tokenize", "continue_final_message", "return_assistant_tokens_mask"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # an assistant message whose content is None is yet to be answered
    tools: Tools = None
    grammar: Grammar | None = None
    tokenizer: str | None = None  # the fingerprint of the tokenizer that any stored token ids belong to
    template_options: dict[str, Any] | None = None  # the settings that their prompts were made with
    request_options: dict[str, Any] | None = None  # for the template, from the request itself

    @property
    def next_reply(self) -> int:
        """The place of the first unanswered reply, or else of the last one."""
        unanswered = (index for index, message in enumerate(self.messages) if message["content"] is None)
        return next(unanswered, len(self.messages) - 1)


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    loss_mask: list[int] | None = None
    grammar: Grammar | None = None


@dataclass(frozen=True)
class Document:
    text: str
    grammar: Grammar | None = None


Example = Conversation | Tokens | Document


def has_prompt_columns(record: Record, columns: Columns) -> bool:
    """Tell whether the record has the column that the user named for chats or prompts."""
    path = columns.prompt or columns.messages
    if path is None or not isinstance(record.value, dict):
        return False
    return at_path(fields_of(record.value, "a record"), path, record.where) is not None


def recognise(record: Record, columns: Columns, need_response: bool = True) -> Example:
    """Raise SkipRecord for a record that cannot be used, and UserError where only the user can say what is meant."""
    if record.problem:
        raise SkipRecord(record.problem)
    value = {"messages": record.value} if isinstance(record.value, list) else record.value
    if not isinstance(value, dict):
        raise SkipRecord("is not an object with named columns")
    fields = {name: item for name, item in fields_of(value, "a record").items() if item != "" and item != []}
    for medium in MEDIA_COLUMNS:
        if medium in fields:
            raise SkipRecord(f"has {medium}, and only text is supported")
    if columns == Columns():
        if "input_ids" in fields and ("loss_mask" in fields or not fields.keys() & set(MESSAGE_COLUMNS)):
            return _tokens(fields)
        has_null_response = "response" in value and "response" not in fields
        fields = as_chat(fields, record.where, has_null_response and need_response) or fields

    turns = _Turns(fields, columns, record.where).find(need_response)
    if turns is not None:
        return _conversation(turns, _with_neighbours(fields, columns, record.where), record.where)
    if isinstance(fields.get("text"), str) and columns == Columns():
        return Document(text_of(fields["text"]), _grammar(fields))
    raise SkipRecord(
        f"has no prompt among its columns ({', '.join(sorted(fields)[:8])}); "
        "set data.columns.messages, or data.columns.prompt and data.columns.response"
    )


def _with_neighbours(fields: Fields, columns: Columns, where: str) -> Fields:
    """The tools and the system text of a nested chat lie beside it."""
    parent = structured(at_path(fields, (columns.messages or "").rpartition(".")[0], where), where)
    return {**fields, **fields_of(parent, "a column")} if isinstance(parent, dict) else fields


def _conversation(turns: Any, fields: Fields, where: str) -> Conversation:
    messages = read_messages(turns, where)
    system = fields.get("system") or fields.get("system_prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(system)})
    request_options = structured(fields.get("chat_template_kwargs"), where) or {}
    if not isinstance(request_options, dict) or request_options.keys() & NOT_OPTIONS:
        raise SkipRecord("has chat_template_kwargs that are not options for a template")
    if isinstance(fields.get("reasoning_effort"), str):
        request_options = {"reasoning_effort": fields["reasoning_effort"], **request_options}
    return Conversation(
        messages=messages,
        tools=read_tools(first_of(fields, "tools", "functions"), where),
        grammar=_grammar(fields),
        tokenizer=fields.get("tokenizer"),
        template_options=structured(fields.get("template_options"), where),
        request_options={name: value for name, value in request_options.items() if value is not None} or None,
    )


@dataclass(frozen=True)
class _Turns:
    """Gathers a chat's turns from the columns that hold them."""

    fields: Fields
    columns: Columns
    where: str

    def find(self, need_response: bool) -> Any:
        chosen = self._chosen() if self.columns == Columns() else None
        if chosen and _opens_a_chat(chosen):
            return chosen
        chat_column = None if self.columns.prompt else self._pick("messages", MESSAGE_COLUMNS)
        if chat_column:
            turns = structured(self._value(chat_column), self.where)
            is_unanswered = read_messages(turns, self.where)[-1]["content"] is None
            return turns + self._reply_to_chat(chosen) if need_response and is_unanswered else turns
        prompt_column = self._pick("prompt", PROMPT_COLUMNS if self.fields.keys() & set(PROMPT_COLUMNS) else ("input",))
        if prompt_column is None:
            return None
        prompt = self._prompt(prompt_column)
        if not need_response:
            return prompt
        reply_column = self._pick("response", RESPONSE_COLUMNS)
        return prompt + (self._reply(reply_column) if reply_column else chosen or [])

    def _value(self, column: str) -> Any:
        return at_path(self.fields, column, self.where)

    def _pick(self, part: str, names: tuple[str, ...]) -> str | None:
        named = getattr(self.columns, part)
        if named:
            if self._value(named) is None:
                raise SkipRecord(f"has nothing in the column '{named}', which data.columns.{part} names")
            return column_name(named)
        found = [name for name in names if name in self.fields]
        if len(found) > 1:
            raise UserError(f"{self.where} has both {' and '.join(found)}. Set data.columns.{part} to the one to use.")
        return found[0] if found else None

    def _chosen(self) -> list[Any] | None:
        """Return the preferred side of a preference pair: a reply, or a whole chat."""
        column = next((name for name in CHOSEN_COLUMNS if isinstance(self.fields.get(name), str | dict | list)), None)
        if column is None or (
            isinstance(self.fields[column], list) and not _as_messages(self.fields[column], self.where)
        ):
            return None
        return self._reply(column)

    def _reply_to_chat(self, chosen: list[Any] | None) -> list[Any]:
        column = self._pick("response", RESPONSE_COLUMNS)
        if column is None:
            return chosen or []
        if not self.columns.response and not _as_messages(self._value(column), self.where):
            raise UserError(
                f"{self.where} has a chat that ends unanswered, and a column '{column}'. "
                f"If that holds the reply, set data.columns.response={column}; if not, remove it."
            )
        return self._reply(column)

    def _prompt(self, column: str) -> list[Any]:
        prompt = self._value(column)
        if column == "turns":
            prompt = structured(prompt, self.where)
        messages = _as_messages(prompt, self.where)
        if messages:
            return messages
        if isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt):
            turns = [part for turn in prompt for part in ({"role": "user", "content": turn}, {"role": "assistant"})]
            return turns[:-1]
        history = structured(self.fields.get("history", []), self.where)
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise SkipRecord("has a history that is not a list of prompt and reply pairs")
        earlier = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        outermost = column.partition(".")[0]
        extra = [self.fields[name] for name in ("input", "context") if name in self.fields and name != outermost]
        return [*earlier, {"role": "user", "content": "\n\n".join(map(text_of, [prompt, *extra]))}]

    def _reply(self, column: str) -> list[Any]:
        reply = self._value(column)
        if isinstance(reply, list) and all(isinstance(item, str) for item in reply):
            raise SkipRecord(f"has a list of texts in {column}, not one reply")
        names = ("reasoning", "reasoning_content", "thinking")
        reasoning = {name: self.fields[name] for name in names if name in self.fields}
        return _as_messages(reply, self.where) or [{"role": "assistant", "content": reply, **reasoning}]


def _as_messages(value: Any, where: str) -> list[Any] | None:
    """Return a message or a list of them, the list also as JSON text. Other JSON is what the user wrote."""
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"', value):
        value = structured(value, where)
    items = value if isinstance(value, list) else [value]
    has_roles = all(isinstance(item, dict) and {"role", "from"} & set(map(column_name, item)) for item in items)
    return items if has_roles else None


def _opens_a_chat(turns: list[Any]) -> bool:
    role = column_name(first_of(fields_of(turns[0], "a message"), "role", "from"))
    return role in ("system", "developer", "user", "human")


def _tokens(fields: Fields) -> Tokens:
    ids = structured(fields["input_ids"], "input_ids")
    if not isinstance(ids, list) or not ids or not all(type(token) is int for token in ids):
        raise SkipRecord("has input_ids that are not a list of integers")
    if "labels" in fields and "loss_mask" not in fields:
        return _labelled(ids, fields)
    return Tokens(ids, _mask(fields, "loss_mask", len(ids)), _grammar(fields))


def _mask(fields: Fields, name: str, length: int) -> list[int] | None:
    mask = structured(fields.get(name), name)
    is_sound = isinstance(mask, list) and len(mask) == length and all(mark in (0, 1) for mark in mask)
    if mask is not None and not is_sound:
        raise SkipRecord(f"has a {name} that is not one 0 or 1 for each token")
    return mask


def _labelled(ids: list[int], fields: Fields) -> Tokens:
    labels = structured(fields["labels"], "labels")
    is_aligned = isinstance(labels, list) and len(labels) == len(ids)
    if not is_aligned or any(label not in (IGNORED_LABEL, token) for label, token in zip(labels, ids, strict=True)):
        raise SkipRecord("has labels that are not its input_ids or -100, place by place; do not shift them")
    attended = _mask(fields, "attention_mask", len(ids)) or [1] * len(ids)
    places = [place for place, mark in enumerate(attended) if mark]
    mask = [int(labels[place] != IGNORED_LABEL) for place in places]
    return Tokens([ids[place] for place in places], mask, _grammar(fields))


def _grammar(fields: Fields) -> Grammar | None:
    kinds: list[Any] = [kind for kind in ("json_schema", "regex", "ebnf") if kind in fields]
    if len(kinds) > 1:
        raise SkipRecord("has more than one of json_schema, regex and ebnf")
    if not kinds:
        return None
    value = fields[kinds[0]]
    return Grammar(kinds[0], value if isinstance(value, str) else json.dumps(value))

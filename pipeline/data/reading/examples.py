"""Recognise what a row holds, and bring it into one of three forms."""

import json
import re
from dataclasses import dataclass
from typing import Any

from pipeline.data.reading.columns import (
    MEDIA_COLUMNS,
    MESSAGE_COLUMNS,
    PROMPT_COLUMNS,
    RESPONSE_COLUMNS,
    Columns,
    column_name,
)
from pipeline.data.reading.formats import Record
from pipeline.data.reading.messages import Message, SkipRecord, read_messages, read_tools, structured, text_of
from pipeline.decoding.requests import Grammar
from pipeline.errors import UserError


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]  # an assistant message whose content is None is yet to be answered
    tools: list[dict[str, Any]] | None = None
    grammar: Grammar | None = None
    tokenizer: str | None = None  # the fingerprint of the tokenizer that any stored token ids belong to
    template_options: dict[str, Any] | None = None  # those that their prompts were made with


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


def recognise(record: Record, columns: Columns, need_response: bool = True) -> Example:
    """Raises SkipRecord for a row that cannot be used, and UserError where only the user can say what is meant."""
    if record.problem:
        raise SkipRecord(record.problem)
    value = {"messages": record.value} if isinstance(record.value, list) else record.value
    if not isinstance(value, dict):
        raise SkipRecord("is not an object with named columns")
    row = {column_name(key): item for key, item in value.items() if item is not None and item != "" and item != []}
    for medium in MEDIA_COLUMNS:
        if medium in row:
            raise SkipRecord(f"has {medium}, and only text is supported")
    grammar = _grammar(row)

    def pick(part: str, names: tuple[str, ...]) -> str | None:
        if chosen := getattr(columns, part):
            if column_name(chosen) not in row:
                raise SkipRecord(f"has nothing in the column '{chosen}', which data.columns.{part} names")
            return column_name(chosen)
        found = [name for name in names if name in row]
        if len(found) > 1:
            raise UserError(
                f"{record.where} has both {' and '.join(found)}. Set data.columns.{part} to the one to use."
            )
        return found[0] if found else None

    if "input_ids" in row and columns == Columns() and ("loss_mask" in row or not row.keys() & set(MESSAGE_COLUMNS)):
        return _tokens(row, grammar)
    if not columns.prompt and (name := pick("messages", MESSAGE_COLUMNS)):
        turns = structured(row[name], record.where)
        ends_unanswered = read_messages(turns, record.where)[-1]["content"] is None
        if need_response and ends_unanswered and columns.response:
            turns = turns + _reply(row, pick("response", RESPONSE_COLUMNS))
        elif need_response and ends_unanswered and (name := pick("response", RESPONSE_COLUMNS)):
            raise UserError(
                f"{record.where} has a chat that ends unanswered, and a column '{name}'. "
                f"If that holds the reply, set data.columns.response={name}; if not, remove it."
            )
    elif name := pick("prompt", PROMPT_COLUMNS if row.keys() & set(PROMPT_COLUMNS) else ("input",)):
        turns = _prompt(row, name) + (_reply(row, pick("response", RESPONSE_COLUMNS)) if need_response else [])
    elif isinstance(row.get("text"), str) and columns == Columns():
        return Document(text_of(row["text"]), grammar)
    else:
        raise SkipRecord(
            f"has no prompt among its columns ({', '.join(sorted(row)[:8])}); "
            "set data.columns.messages, or data.columns.prompt and data.columns.response"
        )
    messages = read_messages(turns, record.where)
    if (system := row.get("system") or row.get("system_prompt")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(system)})
    tools = read_tools(row.get("tools"), record.where)
    options = structured(row.get("template_options"), record.where)
    return Conversation(messages, tools, grammar, row.get("tokenizer"), options)


def _as_messages(value: Any, where: str) -> list[Any] | None:
    """A list of messages, also as JSON text. Other JSON in a prompt or a reply is what the user wrote."""
    value = structured(value, where) if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"', value) else value
    if isinstance(value, list) and all(
        isinstance(m, dict) and {"role", "from"} & set(map(column_name, m)) for m in value
    ):
        return value
    return None


def _prompt(row: dict[str, Any], column: str) -> list[Any]:
    prompt = structured(row[column], column) if column == "turns" else row[column]
    if messages := _as_messages(prompt, column):
        return messages
    if isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt):
        return [part for turn in prompt for part in ({"role": "user", "content": turn}, {"role": "assistant"})][:-1]
    history = structured(row.get("history", []), "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise SkipRecord("has a history that is not a list of prompt and reply pairs")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    extra = [row[name] for name in ("input", "context") if name in row and name != column]
    return [*earlier, {"role": "user", "content": "\n\n".join(map(text_of, [prompt, *extra]))}]


def _reply(row: dict[str, Any], column: str | None) -> list[Any]:
    if column is None:
        return []
    if isinstance(row[column], list) and all(isinstance(item, str) for item in row[column]):
        raise SkipRecord(f"has a list of texts in {column}, not one reply")
    reasoning = {name: row[name] for name in ("reasoning", "reasoning_content", "thinking") if name in row}
    return _as_messages(row[column], column) or [{"role": "assistant", "content": row[column], **reasoning}]


def _tokens(row: dict[str, Any], grammar: Grammar | None) -> Tokens:
    ids = structured(row["input_ids"], "input_ids")
    mask = structured(row.get("loss_mask"), "loss_mask")
    if not isinstance(ids, list) or not ids or not all(type(token) is int for token in ids):
        raise SkipRecord("has input_ids that are not a list of integers")
    if mask is not None and (not isinstance(mask, list) or len(mask) != len(ids) or any(m not in (0, 1) for m in mask)):
        raise SkipRecord("has a loss_mask that is not one 0 or 1 for each token")
    return Tokens(ids, mask, grammar)


def _grammar(row: dict[str, Any]) -> Grammar | None:
    found = [Grammar(kind, _as_text(row[kind])) for kind in ("json_schema", "regex", "ebnf") if kind in row]  # type: ignore[arg-type]
    if len(found) > 1:
        raise SkipRecord("has more than one of json_schema, regex and ebnf")
    return found[0] if found else None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)

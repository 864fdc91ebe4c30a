"""A data set's own columns: a chat, a prompt with its reply, or the preferred side of a pair."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.data.reading.columns import (
    CHOSEN_COLUMNS,
    MESSAGE_COLUMNS,
    PROMPT_COLUMNS,
    RESPONSE_COLUMNS,
    Columns,
    column_name,
)
from pipeline.data.reading.content import Fields, SkipRecord, filled, structured, text_of
from pipeline.data.reading.messages import is_turn, read_messages, role_of
from pipeline.data.reading.places import Place, opened
from pipeline.errors import UserError

ASKING_COLUMNS = {*MESSAGE_COLUMNS, *PROMPT_COLUMNS, "input"}
REASONING_COLUMNS = ("reasoning", "reasoning_content", "thinking")


def without_notes(record: Fields, columns: Columns) -> Fields:
    """Drop columns such as `prompt.version` or `output.score`, which only describe the prompt or the reply."""
    names = {column_name(key) for key, item in record.items() if item not in (None, "")}
    if not names & {*ASKING_COLUMNS, column_name(columns.prompt or "prompt")}:
        return record
    taken = {*ASKING_COLUMNS, "context", "history", "system", "tools", "functions"}
    if names & set(RESPONSE_COLUMNS):
        taken |= {*RESPONSE_COLUMNS, *CHOSEN_COLUMNS, *REASONING_COLUMNS}
    note = re.compile(rf"({'|'.join(sorted(taken - columns.names()))})\.\D")  # a number is a place in a list
    return {key: item for key, item in record.items() if not note.match(column_name(key))}


@dataclass(frozen=True)
class ColumnTurns:
    """Gathers a chat's turns from the columns that hold them."""

    record: Place
    columns: Columns

    @cached_property
    def fields(self) -> Fields:
        return filled(self.record.fields)

    @property
    def where(self) -> str:
        return self.record.where

    def find(self, need_response: bool) -> Any:
        chosen = self.chosen()
        if chosen and role_of(chosen[0]) in ("system", "user"):
            return chosen
        chat_column = None if self.columns.prompt else self._pick("messages", MESSAGE_COLUMNS)
        if chat_column:
            turns = opened(self._value(chat_column), self.where)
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
        place = self.record.at(column)
        return place.raw if place else self.fields.get(column)

    def _pick(self, part: str, names: tuple[str, ...]) -> str | None:
        named = getattr(self.columns, part)
        if named:
            if self._value(named) is None:
                raise SkipRecord(f"has nothing in the column '{named}', which data.columns.{part} names")
            return named.lower()
        found = [name for name in names if name in self.fields]
        if len(found) > 1:
            raise UserError(f"{self.where} has both {' and '.join(found)}. Set data.columns.{part} to the one to use.")
        return found[0] if found else None

    def chosen(self) -> list[Any] | None:
        """Return the preferred side of a preference pair: a reply, or a whole chat."""
        column = next((name for name in CHOSEN_COLUMNS if isinstance(self.fields.get(name), str | dict | list)), None)
        if column is None or self.columns != Columns():
            return None
        messages = _as_messages(self.fields[column], self.where)
        return messages or (None if isinstance(self.fields[column], list) else self._reply(column))

    def _reply_to_chat(self, chosen: list[Any] | None) -> list[Any]:
        column = self._pick("response", RESPONSE_COLUMNS)
        if column is None:
            return chosen or []
        if not self.columns.response and not _is_stored_as_messages(self._value(column)):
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
        reasoning = {name: self.fields[name] for name in REASONING_COLUMNS if name in self.fields}
        if _is_stored_as_messages(reply):
            return reply if isinstance(reply, list) else [reply]
        return [{"role": "assistant", "content": reply, **reasoning}]


def _is_stored_as_messages(value: Any) -> bool:
    return bool(value) and all(map(is_turn, value if isinstance(value, list) else [value]))


def _as_messages(value: Any, where: str) -> list[Any] | None:
    """Return a message or a list of them, the list also as JSON text. Other JSON is what the user wrote."""
    if isinstance(value, str):
        value = opened(value, where)
        if not isinstance(value, list) or not any(map(role_of, value)):
            return None
    return (value if isinstance(value, list) else [value]) if _is_stored_as_messages(value) else None

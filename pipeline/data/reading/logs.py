"""Find the request and the reply, wherever a server, a gateway or a tracer has put them.

The request is the outermost chat that does not lie in a response. The reply is the nearest one beside it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.data.reading.columns import CHOSEN_COLUMNS, MESSAGE_COLUMNS, PROMPT_COLUMNS, Columns
from pipeline.data.reading.content import Fields, SkipRecord, first_of, structured
from pipeline.data.reading.messages import is_turn, read_messages, role_of, turn_fields
from pipeline.data.reading.options import TOOL_KEYS, grammar_in, options_beside
from pipeline.data.reading.pairs import ColumnTurns
from pipeline.data.reading.places import Place
from pipeline.data.reading.responses import (
    FAILED,
    REPLY_WORDS,
    RESPONSE_WORDS,
    Reply,
    has_failed,
    is_empty_body,
    reply_in,
)
from pipeline.data.reading.traces import is_span
from pipeline.errors import UserError, require

REQUEST_WORDS = ("request", "input", "inputs", "prompt", "prompts", "contents", "params", "obj")
LOG_MARKS = {"call_type", "request_id", "model_parameters", "invocation_params", "extra_body", "sampling_params"}
MESSAGE_KEYS = {"role", "content", "name", "reasoning", "reasoning_content", "thinking"}
# Keys that a framework gives a message, and that nobody asks a model for.
FRAMEWORK_KEYS = {"tool_calls", "function_call", "refusal", "annotations", "parts", "lc", "additional_kwargs"}
DEEPEST = 7


class AmbiguousReply(UserError):
    def __init__(self, response: Place, message: Place) -> None:
        super().__init__(
            f"{response.where} has JSON text in '{response.path}' that may be a logged message, or the reply itself. "
            f"If it wraps the reply, set data.columns.response={message.path}.content; if the model wrote that JSON, "
            f"set data.columns.response={response.path}."
        )


def turns_at(place: Place) -> list[Any] | None:
    """Return the chat that stands here. Some frameworks log a batch of one."""
    value = place.value
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    if not isinstance(value, list) or not value or not is_turn(value[0]):
        return None
    return value if not isinstance(place.raw, str) or any(map(role_of, value)) else None


@dataclass(frozen=True)
class Call:
    request: Place  # a chat, or the text of a prompt
    columns: Columns
    is_column: bool  # it stands where a data set has its prompts, so the record may be no log at all

    @cached_property
    def turns(self) -> list[Any] | None:
        return turns_at(self.request)

    @cached_property
    def responses(self) -> list[Place]:
        """The places that may hold the reply, the nearest first."""
        if self.columns.response:
            return list(filter(None, [self.request.line[-1].at(self.columns.response)]))
        around = (place for holder in self.request.line[1:] for place in holder.children.values())
        return [place for place in around if place.is_named(RESPONSE_WORDS) and place not in self.request.line]

    @cached_property
    def _wrapped(self) -> tuple[Place, Reply] | None:
        found = [(place, reply) for place in self.responses if (reply := reply_in(place))]
        found += [(place, reply) for place in self.responses if (reply := self._after_the_request(place))]
        return next((one for one in found if one[1].is_in_body), found[0] if found else None)

    def _after_the_request(self, response: Place) -> Reply | None:
        """An agent's output is the whole chat again, with its own turns added."""
        whole = turns_at(response.children.get("messages", response)) or []
        asked = self.turns or whole
        if len(whole) <= len(asked) or list(map(turn_fields, whole[: len(asked)])) != list(map(turn_fields, asked)):
            return None
        return Reply(response, whole[len(asked) :], is_in_body=True)

    @property
    def has_body(self) -> bool:
        return self._wrapped is not None and self._wrapped[1].is_in_body

    @property
    def is_log(self) -> bool:
        record = self.request.line[-1]
        return self.request.parent is not record or _is_marked(record) or self.has_body

    @cached_property
    def options(self) -> Fields:
        return options_beside(self.request, self.is_log)

    def check_succeeded(self) -> None:
        """A data set may have a column `error` or `status` of its own, beside a whole chat or a pair."""
        if self._wrapped and self._wrapped[1].is_in_body:
            accounts = self._wrapped[1].place.line[1:] + self.request.line[1:]
        elif role_of(self.turns[-1]) != "assistant" if self.turns else self.is_log:
            if self._wrapped is None and any(map(is_empty_body, self.responses)):
                raise SkipRecord(FAILED)
            around = self.request.line[1:] if self.is_log or self.request.name in MESSAGE_COLUMNS else []
            accounts = around + [place for place in self.responses if not isinstance(place.raw, str)]
        else:
            accounts = []
        if any(map(has_failed, accounts)):
            raise SkipRecord(FAILED)

    def reply(self) -> Reply | None:
        """Return None where there is none, or where it is a data set's plain column."""
        if self._wrapped and self._is_wrapper(*self._wrapped):
            return self._wrapped[1]
        if self.is_column and not (self.turns and self.is_log and self.request.name not in MESSAGE_COLUMNS):
            return None
        for response in self.responses:
            is_said = self.columns.response or response.is_named(REPLY_WORDS)
            for place in [response] if isinstance(response.raw, str) else response.named("value", "text", "output"):
                if isinstance(place.raw, str) and (is_said or place.name == "text"):
                    is_quoted = place.name == "span_outputs" and place.raw.startswith('"')  # MLflow writes JSON
                    text = structured(place.raw, place.where) if is_quoted else place.raw
                    return Reply(place, [{"role": "assistant", "content": text}])
        if self.is_column or all(place.name == "stream" for place in self.responses):
            return None
        raise SkipRecord(
            "has a response that is not the body of a finished one, such as an error text; "
            "if it is the reply, set data.columns.response"
        )

    def messages(self, reply: Reply | None) -> list[Any] | None:
        """Return the request's turns and the reply's, or None where they are a data set's plain columns."""
        if self.is_column and (reply is None or not (self.turns or self.is_log or reply.is_in_body)):
            return None
        columns = ColumnTurns(self.request.line[-1], self.columns)
        turns = self.turns or (columns.find(need_response=False) if self.is_column else None)
        turns = [self._opened(turn) for turn in turns or [{"role": "user", "content": self.request.raw}]]
        turns = [turn for turn in turns if not _is_a_definition(turn)]
        if reply is None:
            return turns + (columns.chosen() or [])
        if not turns or role_of(turns[-1]) != "assistant":
            return turns + reply.turns
        if not self.is_log:
            return turns if self.request.name in MESSAGE_COLUMNS else turns + reply.turns
        whole, answered = (read_messages(one, self.request.where) for one in (turns, turns[:-1] + reply.turns))
        if whole[-1]["content"] != answered[-1]["content"]:
            raise SkipRecord("is a request that begins the assistant's reply itself")
        return turns[:-1] + reply.turns  # the whole chat, with the response kept beside it

    @property
    def tools(self) -> Any:
        """Some tracers list a request's tools among its messages."""
        given = first_of(self.options, *(TOOL_KEYS if self.is_log else ("tools", "functions")))
        return given or [turn["content"] for turn in self.turns or [] if _is_a_definition(turn)]

    def _opened(self, turn: Any) -> Any:
        """An attribute of a span cannot hold a list of parts, so that it is written as JSON text."""
        if not isinstance(turn, dict) or not self.request.path.endswith("gen_ai.prompt"):
            return turn
        content = turn.get("content")
        is_parts = isinstance(content, str) and re.match(r'\[\{"type": ?"(text|image|tool_)', content)
        return {**turn, "content": structured(content, self.request.where)} if is_parts else turn

    def _is_wrapper(self, response: Place, reply: Reply) -> bool:
        """Tell a logged message in JSON text from a reply that the model wrote as JSON."""
        if reply.is_in_body or not reply.place.is_in_text or not isinstance(response.raw, str):
            return True
        message = reply.place.fields
        if (self.turns or self.is_log) and reply.place.value.keys() & FRAMEWORK_KEYS:
            return True
        if self.turns and grammar_in(self.options, response.where) and str(message.get("content"))[:1] not in "{[":
            return False  # its content is not what the request asked for
        if self.turns and self.request.is_in_text and message.keys() <= MESSAGE_KEYS:
            return True  # it is stored as the chat is
        if self.columns.response or not (self.turns or self.is_log or isinstance(response.value, list)):
            return False
        raise AmbiguousReply(response, reply.place)


def _is_marked(record: Place) -> bool:
    return is_span(record) or bool(record.fields.keys() & LOG_MARKS)


def _is_a_definition(turn: Any) -> bool:
    content = turn.get("content") if isinstance(turn, dict) and turn.get("role") == "tool" else None
    return isinstance(content, dict) and content.get("type") == "function" and "tool_call_id" not in turn


def find_call(record: Place, columns: Columns) -> Call | None:
    named = columns.prompt or columns.messages
    own = record.at(named) if named else next(record.named(*MESSAGE_COLUMNS, *PROMPT_COLUMNS, "input", "text"), None)
    if own is None:
        is_elsewhere = not named and not any(turns_at(place) for place in record.named(*CHOSEN_COLUMNS))
        request = (_chat_in(record) or _prompt_in(record)) if is_elsewhere else None
        return Call(request, columns, False) if request else None
    call = Call(own, columns, True)
    if call.turns or columns.prompt:
        return call
    is_object = isinstance(own.raw, dict)
    request = _chat_in(own) if named or is_object or own.name in (*MESSAGE_COLUMNS, "input") else None
    if is_object or _is_marked(record):  # elsewhere, JSON text with a key `prompt` is what a user wrote
        request = request or _prompt_in(own)
    if call.has_body and not named:  # a log's own `query` or `prompt` may be a label or a preview
        request = request or _chat_in(record)
    return Call(request, columns, False) if request else call


def _chat_in(outer: Place) -> Place | None:
    for level in _levels(outer):
        chats = [place for place in level if _is_named_for_a_chat(place) and turns_at(place)]
        chats = [place for place in chats if _is_requested(place)] or chats
        for other in chats[1:]:
            require(
                other.name != chats[0].name or other.value == chats[0].value,
                f"{outer.where} has both {chats[0].path} and {other.path}. Set data.columns.messages to one of them.",
            )
        if chats:
            return chats[0]
    return None


def _prompt_in(outer: Place) -> Place | None:
    holders = (place for level in _levels(outer) for place in level if _may_hold_a_prompt(place))
    prompts = (place for holder in holders for place in holder.named("prompt", "input", "text", "input_ids"))
    return next((place for place in prompts if isinstance(place.raw, str | list)), None)


def _levels(outer: Place) -> Iterator[list[Place]]:
    level = [outer]
    for _ in range(DEEPEST):
        yield level
        level = [child for place in level for child in place.children.values() if not child.is_named(RESPONSE_WORDS)]


def _is_named_for_a_chat(place: Place) -> bool:
    is_value = place.name == "value" and place.parent is not None and place.parent.is_named(REQUEST_WORDS)
    return is_value or place.name in MESSAGE_COLUMNS or place.is_named(REQUEST_WORDS)


def _is_requested(place: Place) -> bool:
    return any(outer.is_named(REQUEST_WORDS) for outer in place.line)


def _may_hold_a_prompt(place: Place) -> bool:
    is_body = place.name in ("body", "gen_ai", "params", "obj") or place.is_named(["request"])
    return is_body or (place.parent is not None and bool(place.fields.keys() & {"model", "sampling_params"}))

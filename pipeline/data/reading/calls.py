"""A request and its reply, which is the nearest one beside it.

A record that is a whole chat or pair in its own columns is no log.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pipeline.data.reading.bodies import holds_body, is_unreadable
from pipeline.data.reading.columns import CHOSEN_COLUMNS, MESSAGE_COLUMNS, RESPONSE_COLUMNS, Columns
from pipeline.data.reading.content import Fields, SkipRecord, first_of, structured
from pipeline.data.reading.marks import is_marked, is_span
from pipeline.data.reading.messages import is_turn, read_messages, role_of, turn_fields
from pipeline.data.reading.options import PARAMETERS, SURROUNDINGS, TOOL_KEYS, grammar_in, options_beside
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
from pipeline.errors import UserError, require

MESSAGE_KEYS = {"role", "content", "name", "reasoning", "reasoning_content", "thinking"}
# Keys that a framework gives a message, and that nobody asks a model for.
FRAMEWORK_KEYS = {
    *("tool_calls", "function_call", "call_id", "refusal", "annotations", "parts", "lc", "additional_kwargs"),
    *("finish_reason", "stop_reason"),
}


class AmbiguousReply(UserError):
    def __init__(self, response: Place, message: Place) -> None:
        super().__init__(
            f"{response.where} has JSON text in '{response.path}' that may be a logged message, or the reply itself. "
            f"If it wraps the reply, set data.columns.response={message.path}.content; if the model wrote that JSON, "
            f"set data.columns.response={response.path}."
        )


class UnreadableReply(SkipRecord):
    def __init__(self) -> None:
        super().__init__("has a response that its logger cut short or printed from Python; log it whole, as JSON")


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

    @property
    def record(self) -> Place:
        return self.request.line[-1]

    @property
    def _ends_with_a_reply(self) -> bool:
        return self.turns is not None and role_of(self.turns[-1]) == "assistant"

    @cached_property
    def is_answered(self) -> bool:
        """Tell a record that is whole in its own columns. A tracer's `input` and `output` are not such columns."""
        name = self.request.name
        is_traced = name == "input" and (self.turns or is_span(self.record))
        if not self.is_column or self.request.parent is not self.record or is_traced:
            return False
        if self._ends_with_a_reply or (name == "text" and not is_marked(self.record)):
            return True
        replies = self.record.named(*RESPONSE_COLUMNS, *CHOSEN_COLUMNS, self.columns.response or "response")
        return name not in MESSAGE_COLUMNS and any(not isinstance(one.raw, dict) or is_turn(one.raw) for one in replies)

    @cached_property
    def responses(self) -> list[Place]:
        """The places that may hold the reply, the nearest first."""
        if self.columns.response:
            return list(filter(None, [self.record.at(self.columns.response)]))
        if self.is_answered:  # a body may still stand in its own columns, or go on from its last turn
            more = ("response_body", "result", "choices") if self._ends_with_a_reply else ()
            return list(self.record.named(*RESPONSE_COLUMNS, *more))
        line = self.request.line
        around = [place for holder in line[1:] for place in holder.children.values() if place not in line]
        named = [place for place in around if place.is_named(RESPONSE_WORDS)]
        if any(place.name in (*RESPONSE_COLUMNS, *CHOSEN_COLUMNS) for place in around) or any(map(holds_body, named)):
            return named
        return named + the_one(list(filter(holds_body, around)), "response")

    @cached_property
    def _wrapped(self) -> tuple[Place, Reply] | None:
        found = [(place, reply) for place in self.responses if (reply := reply_in(place))]
        found += [(place, reply) for place in self.responses if (reply := self._after_the_request(place))]
        return next((one for one in found if one[1].is_in_body), found[0] if found else None)

    def _after_the_request(self, response: Place) -> Reply | None:
        """Return the turns that a response adds to the request's. An agent's output repeats the whole chat."""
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
        is_logged = self.request.parent is not self.record or (is_marked(self.record) and not self.is_answered)
        return is_logged or self.has_body

    @property
    def _may_be_a_log(self) -> bool:
        return self.is_log or is_marked(self.record)

    @cached_property
    def options(self) -> Fields:
        wrappers = [PARAMETERS, SURROUNDINGS] if self.is_log else [PARAMETERS] if self._may_be_a_log else []
        return options_beside(self.request, wrappers)

    def check_succeeded(self) -> None:
        """Skip a logged request that failed. A data set's own column `error` or `status` is no sign of that."""
        if self._wrapped and self._wrapped[1].is_in_body:
            accounts = self._wrapped[1].place.line[1:] + self.request.line[1:]
        elif not self._ends_with_a_reply if self.turns else self._may_be_a_log:
            if self._wrapped is None and any(map(is_empty_body, self.responses)):
                raise SkipRecord(FAILED)
            around = self.request.line[1:] if self._may_be_a_log or self.request.name in MESSAGE_COLUMNS else []
            accounts = around + [place for place in self.responses if not isinstance(place.raw, str)]
        else:
            accounts = []
        if any(map(has_failed, accounts)):
            raise SkipRecord(FAILED)

    def reply(self) -> Reply | None:
        """Return None where there is none, or where it is a data set's plain column."""
        if self._ends_with_a_reply and self.request.name in MESSAGE_COLUMNS and not self.is_log:
            return None
        if self._wrapped and self._is_wrapper(*self._wrapped):
            return self._wrapped[1]
        texts = [(response, place) for response in self.responses for place in _texts_in(response)]
        said = [
            place
            for response, place in texts
            if self.columns.response or response.is_named(REPLY_WORDS) or place.name == "text"
        ]
        if texts and is_unreadable(said[0] if said else texts[0][1], self.is_log):
            raise UnreadableReply
        if self.is_column and not (self.turns and self.is_log and self.request.name not in MESSAGE_COLUMNS):
            return None
        if said:
            return Reply(said[0], [{"role": "assistant", "content": self._unquoted(said[0])}])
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
        columns = ColumnTurns(self.record, self.columns)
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
        """The request's tools. Some tracers list them among its messages."""
        given = first_of(self.options, *(TOOL_KEYS if self.is_log else ("tools", "functions")))
        return given or [turn["content"] for turn in self.turns or [] if _is_a_definition(turn)]

    def _opened(self, turn: Any) -> Any:
        """Parse a turn's content where it is a list of parts in JSON text, as a span's attributes hold it."""
        if not isinstance(turn, dict) or not self.request.path.endswith("gen_ai.prompt"):
            return turn
        content = turn.get("content")
        is_parts = isinstance(content, str) and re.match(r'\[\{"type": ?"(text|image|tool_)', content)
        return {**turn, "content": structured(content, self.request.where)} if is_parts else turn

    def _unquoted(self, place: Place) -> str:
        """Return a plain reply without the quotes of a logger that writes everything as JSON text, as MLflow does."""
        is_json = (self.request.is_in_text or "\\" in place.raw) and not self.columns.response
        is_quoted = (is_json or place.name == "span_outputs") and place.raw.startswith('"')
        return structured(place.raw, place.where) if is_quoted else place.raw

    def _is_wrapper(self, response: Place, reply: Reply) -> bool:
        """Tell a logged message in JSON text from a reply that the model wrote as JSON."""
        if reply.is_in_body or not reply.place.is_in_text or not isinstance(response.raw, str):
            return True
        message = reply.place.fields
        is_logged = self.turns or self.is_log or is_span(self.record)
        if is_logged and any(map(_is_a_frameworks, [reply.place.value, *reply.turns])):
            return True
        if self.turns and grammar_in(self.options, response.where) and str(message.get("content"))[:1] not in "{[":
            return False  # its content is not what the request asked for
        if self.turns and self.request.is_in_text and message.keys() <= MESSAGE_KEYS:
            return True  # it is stored as the chat is
        is_chat = isinstance(response.value, list) and "role" in message
        if self.columns.response or not (self.turns or self.is_log or is_chat):
            return False
        raise AmbiguousReply(response, reply.place)


def _is_a_frameworks(turn: Any) -> bool:
    return isinstance(turn, dict) and (bool(turn.keys() & FRAMEWORK_KEYS) or isinstance(turn.get("content"), list))


def _texts_in(response: Place) -> list[Place]:
    places = [response] if isinstance(response.raw, str) else response.named("value", "text", "output")
    return [place for place in places if isinstance(place.raw, str)]


def the_one(places: list[Place], part: str) -> list[Place]:
    for other in places[1:]:
        require(
            other.value == places[0].value,
            f"{other.where} has both {places[0].path} and {other.path}. Set data.columns.{part} to one of them.",
        )
    return places[:1]


def _is_a_definition(turn: Any) -> bool:
    content = turn.get("content") if isinstance(turn, dict) and turn.get("role") == "tool" else None
    return isinstance(content, dict) and content.get("type") == "function" and "tool_call_id" not in turn

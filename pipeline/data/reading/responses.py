"""Find the reply in what was logged as the response, and how it ended."""

import re
from dataclasses import dataclass, replace
from typing import Any

from pipeline.data.reading.bodies import is_body
from pipeline.data.reading.content import SkipRecord, first_of
from pipeline.data.reading.messages import is_turn, role_of, turn_fields
from pipeline.data.reading.places import PLAIN_WORDS, Place
from pipeline.data.reading.streams import ENDINGS, generated_message, joined_stream

REPLY_WORDS = ("output", "outputs", "out", "completion", "completions", "answer")
RESPONSE_WORDS = (*REPLY_WORDS, "response", "result", "choices", "stream", "streamed", "chunks", "sse")
ALTERNATIVES = ("choices", "candidates", "generations")
BODY_KEYS = {*ENDINGS, *ALTERNATIVES, "object", "usage", "meta_info", "done"}
ABOUT_THE_END = (
    *("finish_reason", "meta_info", "incomplete_details", "generation_info"),
    *("kwargs", "response_metadata", "provider_specific_fields", "response"),
)
CUT_OFF = {"length", "max_tokens", "max_output_tokens", "abort", "stop_sequence", "model_context_window_exceeded"}
FILTERED = {"error", "content_filter", "content_filtered", "guardrail_intervened", "safety"}
FAILURES = ("failed", "failure", "error", "errored", "cancelled", "canceled", "expired", "status_code_error")
NOTHING = ("None", "null", "nan", "{}", "False", "false")  # as tables write it
FAILED = "is a request that failed"
TERMINATOR = re.compile(r"<[^<>\s]+[|\uff5c]>|</s>|<(eos|end_of_\w+)>")  # unlike a tag such as </answer>


@dataclass(frozen=True)
class Reply:
    place: Place
    turns: list[Any]
    is_in_body: bool = False  # of an API's response, which JSON that a model wrote is not taken for
    text: str | None = None  # where it continues a prompt, and is no message


def reply_in(place: Place) -> Reply | None:
    """Look through streams, envelopes and the first of several choices, for messages or a completion."""
    body = joined_stream(place.value, place.where)
    if body is not None:
        reply = reply_in(place.holding(body))
        if reply is None or has_failed(place.holding(body)):
            raise SkipRecord(FAILED)
        return replace(reply, is_in_body=True)
    reply = _in_list(place) if isinstance(place.value, list) else _in_object(place)
    has_keys = place.fields.keys() & BODY_KEYS or place.fields.get("type") in ("message", "function_call")
    is_in_body = reply and (is_body(place) if place.is_in_text else has_keys)  # a model may have written the text
    return replace(reply, is_in_body=True) if reply and is_in_body else reply


def _in_list(place: Place) -> Reply | None:
    """Find the reply in a list, which holds one reply's messages or items, or else several replies to choose from."""
    first = place.item(0)
    reply = reply_in(first) if first else None
    if reply is None or not is_turn(place.value[0]) or any(outer.name in ALTERNATIVES for outer in place.line):
        return reply
    if any(one.keys() & {"finish_reason", "index"} for one in (place.value[0], turn_fields(place.value[0]))):
        return reply
    has_items = any(isinstance(turn, dict) and turn.get("type") in ("message", "function_call") for turn in place.value)
    return Reply(reply.place, place.value, reply.is_in_body or (has_items and not place.is_in_text))


def _in_object(place: Place) -> Reply | None:
    fields = place.fields
    is_in_choice = place.name == "message" and any(outer.name == "choices" for outer in place.line)
    if "message" not in fields and fields:
        if is_turn(fields) and role_of(fields) == "assistant":
            return Reply(place, [place.value])
        lacks_role = "role" not in fields and fields.keys() & {"content", "tool_calls"}
        if lacks_role and (is_in_choice or fields.get("type") == "message" or _is_bare_message(place)):
            return Reply(place, [{**fields, "role": "assistant"}])
    text = first_of(fields, "text", "generation")
    for child in place.children.values():
        may_hold_it = child.raw is not text and (
            child.name in PLAIN_WORDS or child.is_named(RESPONSE_WORDS + ALTERNATIVES)
        )
        if may_hold_it and (reply := reply_in(child)):
            return reply
    if isinstance(text, str) and (place.value.keys() & {*ENDINGS, "meta_info", "generation_info"}):
        return Reply(place, [{"role": "assistant", "content": text}], not place.is_in_text, text)
    if isinstance(fields.get("response"), str) and is_body(place):
        return Reply(place, [generated_message(fields)])
    if isinstance(fields.get("delta"), dict) and place.parent and place.parent.name == "choices":
        raise SkipRecord("is one chunk of a streamed response; log the whole response")
    return None


def _is_bare_message(place: Place) -> bool:
    has_calls = place.value.keys() & {"tool_calls", "function_call"}
    return bool(has_calls) or (not place.is_in_text and place.fields.keys() <= {"content", *ENDINGS})


def is_empty_body(place: Place) -> bool:
    """Tell an error, or a response that has no reply. Stricter than `has_failed`, as a model may have written it."""
    fields = place.fields
    error = fields.get("error")
    is_error = first_of(fields, "object", "type") == "error" and bool(error or fields.get("message"))
    is_response = str(fields.get("object")).startswith(("chat.completion", "text_completion"))
    return is_error or is_response or (isinstance(error, dict) and "message" in error)


def has_failed(place: Place) -> bool:
    fields = place.fields
    states = [fields.get(name) for name in ("status_code", "status", "level", "type", "object")]
    for status in place.named("status"):
        code = first_of(status.fields, "status_code", "code")
        states.append("error" if code == 2 else code)  # OpenTelemetry's number for it
    words = [str(state).lower() for state in states]
    is_bad_code = any(re.fullmatch(r"[45]\d\d(\.0)?", word) for word in words[:2])
    error = first_of(fields, "error", "error_code", "exception")
    return is_bad_code or any(word in FAILURES for word in words) or str(error or None) not in NOTHING


def is_cut_off(place: Place, may_stop_at_text: bool) -> bool:
    """Tell whether the reply here ended without the model's terminator: at the length limit, or at a stop string.

    Where the request had stop strings and the log does not say what ended the reply, no terminator is made up.
    """
    accounts = [*place.line]
    for account in accounts:
        accounts += [child for child in account.named(*ABOUT_THE_END) if not isinstance(child.raw, str)]
    reasons = {str(reason).lower() for account in accounts for reason in _reasons(account)}
    if reasons & FILTERED:
        raise SkipRecord(FAILED)
    if reasons & CUT_OFF or "stop" not in reasons:
        return bool(reasons & CUT_OFF) or (may_stop_at_text and not reasons)
    objects = [account.value for account in accounts if isinstance(account.value, dict)]
    matched = [one[name] for one in objects for name in ("stop_reason", "matched_stop", "matched") if name in one]
    if not matched:
        return may_stop_at_text
    return any(is_stop_string(text) and text not in ("stop", "end_turn") for text in matched)


def is_stop_string(text: Any) -> bool:
    """Tell a stop string that can cut a reply off. Clients also list the model's own terminator, which cannot."""
    return isinstance(text, str) and bool(text) and not TERMINATOR.fullmatch(text)


def _reasons(account: Place) -> list[Any]:
    if account.name in ("finish_reason", "incomplete_details"):
        return [first_of(account.fields, "type", "reason")]
    several = next((place.value for place in account.named("finish_reasons") if isinstance(place.value, list)), [])
    reason = first_of(account.fields, *ENDINGS)
    return [reason] if isinstance(reason, str) else several[:1]

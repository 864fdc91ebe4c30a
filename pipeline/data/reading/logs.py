"""Requests and responses as servers, proxies and batch APIs log them, brought into the form of a chat."""

from typing import Any

from pipeline.data.reading.columns import MESSAGE_COLUMNS, PROMPT_COLUMNS, REQUEST_COLUMNS, RESPONSE_COLUMNS
from pipeline.data.reading.content import Fields, SkipRecord, fields_of, first_of, structured

RESPONSE_BODIES = ("response", "response_body", "result", "completion", "output")
FAILURES = ("failed", "failure", "error", "errored", "cancelled", "canceled", "expired")
CUT_OFF = ("length", "max_tokens", "max_output_tokens", "abort")
FAILED = "is a request that failed"


def _object(value: Any, where: str) -> Fields | None:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = structured(value, where)
    return fields_of(value, "a body") if isinstance(value, dict) else None


def request_in(record: Fields, where: str) -> Fields | None:
    for name in REQUEST_COLUMNS:
        request = _object(record.get(name), where)
        if request is not None:
            return request if request.keys() & {"messages", "input", "prompt"} else request_in(request, where)
    given = record.get("input")  # OpenAI's preference files
    return fields_of(given, "a body") if isinstance(given, dict) and "messages" in given else None


def as_chat(record: Fields, where: str, has_null_response: bool) -> Fields | None:
    """Return the columns of a plain chat, or None if the record is not an API's."""
    is_plain = record.keys() & {*MESSAGE_COLUMNS, *PROMPT_COLUMNS, "text"} or isinstance(record.get("input"), str)
    request = None if is_plain else request_in(record, where)
    envelope = next(filter(None, (_object(record.get(name), where) for name in RESPONSE_BODIES)), record)
    response = _body_in(envelope, where)
    reply = _reply_in(response)
    has_failed = any(_has_failed(part) for part in (record, envelope, response))
    has_items = _has_input_items(record)
    if request is None and reply is None and not has_items:
        if "messages" in record and has_failed and _is_unanswered(record["messages"]):
            raise SkipRecord(FAILED)
        return None
    if has_null_response or has_failed:
        raise SkipRecord(FAILED)

    if request is not None and reply is None and record.keys() & set(RESPONSE_BODIES):
        _check_is_plain_reply(first_of(record, *RESPONSE_BODIES))
    request = request or record
    if request.get("previous_response_id"):
        raise SkipRecord("goes on from previous_response_id, and so lacks its history")
    turns = _turns_in(request, where)
    if turns is None:
        raise SkipRecord("is a response without its request")
    if reply is not None and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
        if turns[-1].get("content") != reply[0].get("content"):
            raise SkipRecord("is a request that begins the assistant's reply itself")
        turns = turns[:-1]  # the whole chat, with the response kept beside it
    chat = {name: value for name, value in {**record, **request}.items() if name not in ("input", *PROMPT_COLUMNS)}
    if reply is not None:
        chat = {name: value for name, value in chat.items() if name not in RESPONSE_BODIES}
    if "instructions" in request:
        turns = [{"role": "system", "content": request["instructions"]}, *turns]
    if isinstance(request.get("reasoning"), dict):
        chat["reasoning_effort"] = chat.pop("reasoning").get("effort")
    extra = _object(request.get("extra_body"), where) or {}
    return {**extra, **chat, "messages": turns + (reply or [])}


def _check_is_plain_reply(response: Any) -> None:
    """Beside a logged request, anything but a response's body or messages is an error page or a stream."""
    items = response if isinstance(response, list) else [response]
    if not all(isinstance(item, dict) and "role" in item for item in items):
        raise SkipRecord("has a response that is not the body of a finished one, such as an error text or a stream")


def _has_input_items(record: Fields) -> bool:
    """Tell a request to the Responses API. A list in `input` beside a text in `output` is an ordinary pair."""
    items = record.get("input")
    is_pair = bool(record.keys() & {*RESPONSE_COLUMNS, *PROMPT_COLUMNS, *MESSAGE_COLUMNS})
    return isinstance(items, list) and _starts_with_object(items) and not is_pair


def _is_unanswered(turns: Any) -> bool:
    """A data set may have a column `error` or `status` of its own, beside a whole chat."""
    last = turns[-1] if isinstance(turns, list) and turns else None
    return isinstance(last, dict) and last.get("role") in ("user", "tool")


def _body_in(envelope: Fields, where: str) -> Fields:
    is_batch_result = envelope.get("type") == "succeeded"
    return _object(envelope.get("message" if is_batch_result else "body"), where) or envelope


def _has_failed(part: Fields) -> bool:
    status = str(first_of(part, "status_code", "status", "type")).lower()
    is_bad_code = status.isdecimal() and int(status) >= 400
    return is_bad_code or status in FAILURES or bool(part.get("error")) or part.get("object") == "error"


def _turns_in(request: Fields, where: str) -> list[Any] | None:
    if "messages" in request:
        turns = structured(request["messages"], where)
        if not isinstance(turns, list) or not turns:
            raise SkipRecord("has messages that are not a list")
        return turns
    given = first_of(request, "input", *PROMPT_COLUMNS)
    if isinstance(given, list):
        return given or None
    return None if given is None else [{"role": "user", "content": given}]


def _reply_in(response: Fields) -> list[Any] | None:
    """Return the reply's messages or items, or None if this is not the body of a response."""
    choices = response.get("choices")
    choice = fields_of(choices[0], "a choice") if isinstance(choices, list) and _starts_with_object(choices) else {}
    if "delta" in choice:
        raise SkipRecord("is one chunk of a streamed response; log the whole response")
    if "text" in choice and "finish_reason" in choice:
        raise SkipRecord("is from the completions API, whose prompt has been through a template already")
    if choice.get("finish_reason") == "error":
        raise SkipRecord(FAILED)
    if "message" in choice:
        reply = [{"role": "assistant", **fields_of(choice["message"], "a message")}]
        reason = choice.get("finish_reason")
    elif response.get("type") == "message" and "content" in response:
        reply = [{"role": "assistant", "content": response["content"]}]
        reason = response.get("stop_reason")
    elif _has_output_items(response):
        reason = (_object(response.get("incomplete_details"), "") or {}).get("reason")
        reply = [*response["output"], {"type": "message", "role": "assistant"}]
    else:
        return None
    if reason in ("content_filter", "error"):
        raise SkipRecord(FAILED)
    if reason in CUT_OFF:
        reply[-1]["truncated"] = True
    return reply


def _starts_with_object(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict)


def _has_output_items(response: Fields) -> bool:
    items = response.get("output")
    if not isinstance(items, list):
        return False
    has_items = _starts_with_object(items) and items[0].get("type") in ("message", "reasoning", "function_call")
    return has_items or response.get("object") == "response"

"""Bring the turns of a chat into the form that chat templates expect, from any API's or trainer's."""

import re
from collections.abc import Iterator
from typing import Any

from pipeline.data.reading.columns import column_name
from pipeline.data.reading.content import Fields, SkipRecord, fields_of, first_of, kind_of, text_of
from pipeline.data.reading.records import as_json
from pipeline.data.reading.tools import read_calls

Message = dict[str, Any]
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # their content is the call
REASONING_PARTS = ("thinking", "reasoning", "reasoning_content")
CALL_PARTS = ("tool_use", "tool_call", "function_call")
RESULT_PARTS = ("tool_result", "function_call_output", "tool_call_response", "function_response")
ITEMS = (*REASONING_PARTS, *CALL_PARTS, *RESULT_PARTS)
WEIGHTS = ("weight", "loss_weight", "loss", "train")


def _has_role(fields: Fields) -> bool:
    return "role" in fields or "from" in fields


def turn_fields(turn: Any) -> Fields:
    """Return a message's own fields. Frameworks put them inside an object, whose class may be the role."""
    fields = fields_of(turn, "a message")
    if _has_role(fields):
        return fields
    inner = next((fields[name] for name in ("message", "kwargs", "data") if isinstance(fields.get(name), dict)), None)
    kind = fields["id"][-1] if "lc" in fields and isinstance(fields.get("id"), list) and fields["id"] else None
    kind = re.sub(r"_?message(_?chunk)?$", "", str(kind or fields.get("type")).lower())
    own = fields if inner is None else turn_fields(inner)
    if kind in ROLES and kind not in ITEMS and "content" in own:
        extra = own.get("additional_kwargs")
        return {**(extra if isinstance(extra, dict) else {}), "role": kind, **{k: v for k, v in own.items() if v}}
    return own if "role" in own else fields


def is_turn(value: Any) -> bool:
    fields = turn_fields(value) if isinstance(value, dict) else {}
    return _has_role(fields) or fields.get("type") in ITEMS


def role_of(turn: Any) -> str | None:
    fields = turn_fields(turn) if isinstance(turn, dict) else {}
    if _has_role(fields):
        return ROLES.get(column_name(str(first_of(fields, "role", "from"))))
    is_part = fields.get("type") in (*REASONING_PARTS, *CALL_PARTS)
    return "assistant" if is_part else "tool" if fields.get("type") in RESULT_PARTS else None


def said(content: Any) -> Message:
    """Return a message's content. Several text parts are kept beside it, as it is the server that joins them."""
    texts = [text_of(part) for part in _parts(content)]
    return {"content": "".join(texts), **({"parts": texts} if len(texts) > 1 else {})}


def read_messages(turns: Any, where: str) -> list[Message]:
    """Return messages that end with the assistant's. One that is yet to be answered has the content None."""
    if not isinstance(turns, list) or not turns:
        raise SkipRecord("has messages that are not a list")
    messages = _with_calls_joined(message for turn in _with_roles(turns) for message in _messages_in(turn, where))
    opening = next((message["role"] for message in messages if message["role"] != "system"), None)
    if opening != "user":
        raise SkipRecord(f"opens with the {opening}" if opening else "has no user message")
    if messages[-1]["role"] != "assistant":
        return [*messages, {"role": "assistant", "content": None}]
    messages[-1].pop("parts", None)  # no server is given this one
    return messages


def _with_calls_joined(messages: Iterator[Message]) -> list[Message]:
    """Some formats store each call of a reply as a message of its own."""
    result: list[Message] = []
    for message in messages:
        is_only_calls = "tool_calls" in message and not message["content"] and "reasoning_content" not in message
        if is_only_calls and result and result[-1]["role"] == "assistant":
            earlier = result.pop()
            calls = earlier.get("tool_calls", []) + message["tool_calls"]
            message = {**earlier, **message, "content": earlier["content"] or "", "tool_calls": calls}
        result.append(message)
    return result


def _with_roles(turns: list[Any]) -> list[Fields]:
    """Give each turn a role. The Responses API lists a reply's reasoning, text and calls as separate items."""
    result: list[Fields] = []
    reply: Fields | None = None  # the one that further items belong to
    for turn in turns:
        fields = turn_fields(turn)
        has_role = _has_role(fields)
        kind = fields.get("type")
        is_reply_part = not has_role and kind in (*REASONING_PARTS, *CALL_PARTS)
        if is_reply_part or (kind == "message" and fields.get("role") == "assistant"):
            if reply is None:
                reply = {"role": "assistant", "content": []}
                result.append(reply)
            if is_reply_part:
                reply["content"].append(fields)
            else:
                content = fields.get("content", [])
                parts = reply["content"] + (content if isinstance(content, list) else [content])
                reply.update(fields, content=parts)
            continue
        reply = None
        if not has_role and kind in RESULT_PARTS:
            result.append({"role": "user", "content": [fields]})
        elif not has_role and fields and fields.keys() <= ROLES.keys():  # {"human": ..., "assistant": ...}
            order = list(ROLES)
            result += [{"role": role, "content": fields[role]} for role in sorted(fields, key=order.index)]
        else:
            result.append(fields)
    return result


def _messages_in(turn: Fields, where: str) -> Iterator[Message]:
    given_role = column_name(str(turn.get("role", turn.get("from", "(none)"))))
    if given_role not in ROLES:
        raise SkipRecord(f"has the unknown role '{given_role[:20]}'")
    role = ROLES[given_role]
    content = first_of(turn, "content", "value", "contents", "parts", "text")
    texts = turn.get("parts")
    if isinstance(texts, list) and "".join(map(str, texts)) == content:  # as `said` wrote them, and not edited since
        content = texts
    names: Fields = {name: turn[name] for name in ("name", "tool_call_id") if name in turn}
    if given_role in CALLING_ROLES:
        yield _reply({**turn, "tool_calls": content}, [], names, where)
    elif role == "assistant":
        yield _reply(turn, _parts(content), names, where)
    else:
        is_data = role == "tool" and isinstance(content, dict) and not content.keys() & {"type", "text"}
        parts = _parts(as_json(content) if is_data else content)
        results = _take(parts, RESULT_PARTS)
        yield from map(_result, results)
        if role == "user" and not parts and not results:
            raise SkipRecord("has a user message without content")
        if parts or not results:
            yield {"role": role, **said(parts), **names}


def _parts(content: Any) -> list[Any]:
    parts = content if isinstance(content, list) else [] if content is None else [content]
    typed = [_typed(fields_of(part, "content")) if isinstance(part, dict) else part for part in parts]
    return [part for part in typed if not isinstance(part, dict) or "cache_point" not in part]


def _typed(part: Fields) -> Fields:
    """Give a part its type. Some APIs have none, and put the part under a key that says what it is."""
    if "type" in part:
        return part
    if part.get("thought") is True:
        return {**part, "type": "reasoning"}
    if "json" in part:
        return {"type": "text", "text": as_json(part["json"])}
    for kind in ("message_content", *ITEMS):
        if isinstance(part.get(kind), dict):
            return {"type": kind, **fields_of(part[kind], "content")}
    return part


def _take(parts: list[Any], kinds: tuple[str, ...]) -> list[Fields]:
    """Remove the parts of these kinds, and return them."""
    taken = []
    left = []
    for part in parts:
        if isinstance(part, dict) and kind_of(part) in kinds:
            taken.append(part)
        else:
            left.append(part)
    parts[:] = left
    return taken


def _result(part: Fields) -> Message:
    content = first_of(part, "content", "output", "value", "response", "result")
    if isinstance(content, dict) and content.get("type") == "json":
        content = as_json(content.get("value"))
    is_data = isinstance(content, dict) and "type" not in content
    message = {"role": "tool", **said(as_json(content) if is_data else content)}
    identity = first_of(part, "tool_use_id", "call_id", "tool_call_id", "id")
    return message if identity is None else {**message, "tool_call_id": identity}


def _reply(turn: Fields, parts: list[Any], names: Fields, where: str) -> Message:
    thoughts = [
        next(filter(None, map(part.get, ("thinking", "text", "value", "content", "summary", "reasoning_text"))), None)
        or part.get("reasoning")
        for part in _take(parts, REASONING_PARTS)
    ]
    reasoning = turn.get("reasoning_content") or turn.get("reasoning") or turn.get("thinking")
    reasoning = text_of(reasoning or [thought for thought in thoughts if thought])
    calls = read_calls(turn.get("tool_calls") or turn.get("function_call"), where)
    listed = [call.get("id") for call in calls if "id" in call]  # some frameworks have each call in both places
    for part in _take(parts, CALL_PARTS):
        calls += [call for call in read_calls(part.get("value", part), where) if call.get("id") not in listed]

    message: Message = {"role": "assistant", **said(parts or turn.get("refusal")), **names}
    if calls:
        message["tool_calls"] = calls
    if reasoning:
        message["reasoning_content"] = reasoning
    message.update({name: turn[name] for name in ("token_ids", "truncated") if turn.get(name)})
    if first_of(turn, *WEIGHTS) in (0, "0"):
        message["weight"] = 0
    if not (message["content"] or calls or reasoning or "token_ids" in message):
        message["content"] = None
    return message

"""Bring chat messages, tools and tool calls into the form that chat templates expect."""

from typing import Any

from pipeline.data.reading.columns import column_name
from pipeline.data.reading.formats import parse_json

Message = dict[str, Any]
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


class SkipRecord(Exception):
    """The row cannot be used. The message completes 'the row ...', and is what skips are counted by."""


def structured(value: Any, where: str) -> Any:
    """Tables and many JSON files hold lists and objects as JSON text."""
    try:
        return parse_json(value, where) if isinstance(value, str) else value
    except ValueError:
        return value


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SkipRecord(f"has {what} that is not an object")
    return {column_name(key): item for key, item in value.items() if item is not None}


def _without_nulls(value: Any) -> Any:
    """Parquet and Arrow give every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        part = _fields(content, "content")
        kind = str(part.get("type", "text" if "text" in part else next(iter(part), "empty"))).lower()
        if kind not in ("text", "input_text", "output_text"):
            raise SkipRecord(f"has {kind[:20]} content, and only text is supported")
        return text_of(part.get("text", ""))
    if not isinstance(content, str | int | float):
        raise SkipRecord("has content that is not text")
    try:
        return str(content).encode().decode()
    except UnicodeEncodeError:
        raise SkipRecord("has half of a Unicode surrogate pair") from None


def read_tools(tools: Any, where: str) -> list[dict[str, Any]] | None:
    tools = structured(tools, where) or []
    tools = [structured(tool, where) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise SkipRecord("has tools that are not a list of objects")
    return _without_nulls(tools) or None


def _tool_call(value: Any, where: str) -> dict[str, Any]:
    call = _fields(structured(value, where), "a tool call")
    function = _fields(call.get("function", call), "a tool call")
    if "name" not in function:
        raise SkipRecord("has a tool call without a name")
    arguments = _without_nulls(structured(function.get("arguments") or {}, where))
    identity = {"id": call["id"]} if "id" in call else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(value: Any, where: str) -> Message:
    fields = _fields(value, "a message")
    given_role = column_name(fields.get("role", fields.get("from", "(none)")))
    if given_role not in ROLES:
        raise SkipRecord(f"has the unknown role '{given_role[:20]}'")
    content = fields.get("content", fields.get("value"))
    calls = fields.get("tool_calls") or fields.get("function_call")
    if given_role == "function_call":
        content, calls = None, content
    message: Message = {"role": ROLES[given_role], "content": "" if content is None else text_of(content)}
    message.update({name: fields[name] for name in ("name", "tool_call_id") if name in fields})
    if message["role"] != "assistant":
        return message
    if calls := structured(calls, where):
        message["tool_calls"] = [_tool_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := fields.get("reasoning_content") or fields.get("reasoning") or fields.get("thinking"):
        message["reasoning_content"] = text_of(reasoning)
    message.update({name: fields[name] for name in ("token_ids", "truncated") if fields.get(name)})
    if not (message["content"] or calls or reasoning or "token_ids" in message):
        message["content"] = None
    return message


def read_messages(turns: Any, where: str) -> list[Message]:
    """The result always ends with an assistant message, which may be unanswered."""
    if not isinstance(turns, list) or not turns:
        raise SkipRecord("has messages that are not a list")
    messages = [_message(turn, where) for turn in turns]
    opening = next((message["role"] for message in messages if message["role"] != "system"), None)
    if opening != "user":
        raise SkipRecord(f"opens with the {opening}" if opening else "has no user message")
    return messages if messages[-1]["role"] == "assistant" else [*messages, {"role": "assistant", "content": None}]

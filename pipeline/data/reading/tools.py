"""Bring tools and tool calls into the form that chat templates expect, which is OpenAI's for chat."""

from typing import Any

from pipeline.data.reading.content import SkipRecord, fields_of, first_of, structured

Tools = list[dict[str, Any]] | None


def _without_nulls(value: Any) -> Any:
    """Parquet and Arrow give every object the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _listed(value: Any, where: str) -> list[Any]:
    value = structured(value, where) or []
    return [structured(item, where) for item in (value if isinstance(value, list) else [value])]


def read_tools(value: Any, where: str) -> Tools:
    tools = _listed(value, where)
    if not all(isinstance(tool, dict) for tool in tools):
        raise SkipRecord("has tools that are not a list of objects")
    return [_wrapped(_without_nulls(tool)) for tool in tools] or None


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool or "name" not in tool:
        return tool
    function = {
        "parameters" if key == "input_schema" else key: value
        for key, value in tool.items()
        if key not in ("type", "cache_control")
    }
    return {"type": "function", "function": function}


def read_calls(value: Any, where: str) -> list[dict[str, Any]]:
    return [_call(call, where) for call in _listed(value, where)]


def _call(value: Any, where: str) -> dict[str, Any]:
    call = fields_of(value, "a tool call")
    function = fields_of(structured(call.get("function", call), where), "a tool call")
    if "name" not in function:
        raise SkipRecord("has a tool call without a name")
    given = first_of(function, "arguments", "input", "parameters") or {}
    arguments = structured(given, where) if isinstance(given, str) else _without_nulls(given)
    written = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    identity = first_of(call, "call_id", "id")
    return written if identity is None else {"id": identity, **written}

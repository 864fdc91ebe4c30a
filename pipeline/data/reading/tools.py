"""Bring tools and tool calls into the form that chat templates expect, which is OpenAI's for chat."""

from typing import Any

from pipeline.data.reading.columns import column_name
from pipeline.data.reading.content import SkipRecord, fields_of, first_of, structured
from pipeline.data.reading.places import Place, opened

Tools = list[dict[str, Any]] | None
SCHEMA_KEYS = ("parameters", "input_schema", "parameters_json_schema")
CREDENTIALS = ("authorization", "headers")  # of a hosted tool, such as an MCP server. No model is shown them.


def _listed(value: Any, where: str) -> list[Any]:
    value = opened(value, where) or []
    return [opened(item, where) for item in (value if isinstance(value, list) else [value])]


def read_tools(value: Any, where: str) -> Tools:
    tools = [tool for item in _listed(value, where) for tool in _definitions(Place(item, where))]
    if not all(isinstance(tool, dict) for tool in tools):
        raise SkipRecord("has tools that are not a list of objects")
    return [_wrapped(tool, where) for tool in tools] or None


def _definitions(place: Place) -> list[Any]:
    inner = place.at("tool.json_schema") or next(place.named("tool_spec", "function_declarations"), None)
    return _listed(inner.value, place.where) if inner else [place.value]


def _wrapped(tool: dict[str, Any], where: str) -> dict[str, Any]:
    """Put a tool in OpenAI's form. A null description or flag is dropped, and a null in its schema is kept."""
    tool = {key: value for key, value in tool.items() if value is not None and key not in CREDENTIALS}
    if isinstance(tool.get("function"), dict):
        return {**tool, "function": {key: value for key, value in tool["function"].items() if value is not None}}
    if "function" in tool or "name" not in tool:
        return tool
    function = {}
    for key, value in tool.items():
        if column_name(key) in SCHEMA_KEYS:
            schema = opened(value, where)
            function["parameters"] = schema["json"] if isinstance(schema, dict) and "json" in schema else schema
        elif key not in ("type", "cache_control"):
            function[key] = value
    return {"type": "function", "function": function}


def read_calls(value: Any, where: str) -> list[dict[str, Any]]:
    return [_call(call, where) for call in _listed(value, where)]


def _call(value: Any, where: str) -> dict[str, Any]:
    call = fields_of(value, "a tool call")
    call = fields_of(call.get("tool_call", call), "a tool call")
    function = fields_of(structured(call.get("function", call), where), "a tool call")
    name = first_of(function, "name", "tool_name")
    if name is None:
        raise SkipRecord("has a tool call without a name")
    arguments = structured(first_of(function, "arguments", "args", "input", "parameters") or {}, where)
    written = {"type": "function", "function": {"name": name, "arguments": arguments}}
    identity = first_of(call, "call_id", "tool_use_id", "tool_call_id", "id")
    return written if identity is None else {"id": identity, **written}

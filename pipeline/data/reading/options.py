"""What lies beside a request belongs to it: its tools, its grammar, its sampling and its template's options."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pipeline.data.reading.content import Fields, SkipRecord, first_of
from pipeline.data.reading.places import Place, opened
from pipeline.data.reading.responses import RESPONSE_WORDS, is_stop_string
from pipeline.decoding.requests import Grammar

PARAMETERS = re.compile(r"param|request|body|^kwargs$")
SURROUNDINGS = re.compile(
    r"config|settings|^(options|extra|metadata|attributes|inputs?|value|llm|gen_ai|chat|tool|span_inputs)$"
)
# Further off, these may mean something else: a tracer's `system` is the vendor.
COMMON_WORDS = ("system", "system_prompt", "instructions", "regex", "json_schema", "ebnf")
TOOL_KEYS = ("tools", "functions", "tool_definitions", "definitions")
SAMPLING = ("temperature", "top_p", "top_k")
# Options that an engine may refuse once it speculates, each with the value that asks for nothing.
REFUSABLE = {"min_p": 0, "logit_bias": {}, "beam_width": 1}
LOGGED_OPTIONS = "logged_options"  # in regenerate's answers: those that the request had set, with spaces between
REQUEST_MARKS = {*SAMPLING, *REFUSABLE, "max_tokens", "max_completion_tokens", "stream"}
STOPS = ("stop", "stop_sequences", "stop_regex")
# Arguments of apply_chat_template itself, which a record must not set.
NOT_OPTIONS = {"chat_template", "tokenize", "continue_final_message", "return_assistant_tokens_mask"}
ANY_OBJECT = {"type": "object"}


def options_beside(request: Place, wrappers: list[re.Pattern[str]]) -> Fields:
    """Gather the fields around a request, and those in `wrappers`. Of two with one name, the nearer counts."""
    options: Fields = {}
    for holder in request.line[1:]:
        for place in _with_wrappers(holder, wrappers):
            is_own = place.parent is None or (place is request.parent and place.name not in ("gen_ai", "llm"))
            for name, child in place.children.items():
                is_other = name in COMMON_WORDS and not PARAMETERS.search(place.name)
                if is_own or not (is_other or (name in TOOL_KEYS and not _are_objects(child))):
                    options.setdefault(name, child.raw)
    return options


def _with_wrappers(place: Place, wrappers: list[re.Pattern[str]]) -> Iterator[Place]:
    yield place
    for name, child in place.children.items():
        if any(names.search(name) for names in wrappers) and not child.is_named(RESPONSE_WORDS):
            yield from _with_wrappers(child, wrappers)


def _are_objects(place: Place) -> bool:
    return isinstance(place.value, list) and all(place.holding(item).fields for item in place.value)


def template_options(options: Fields, where: str) -> dict[str, Any] | None:
    given = opened(options.get("chat_template_kwargs"), where) or {}
    if not isinstance(given, dict) or given.keys() & NOT_OPTIONS:
        raise SkipRecord("has chat_template_kwargs that are not options for a template")
    reasoning = options.get("reasoning")
    effort = reasoning.get("effort") if isinstance(reasoning, dict) else options.get("reasoning_effort")
    given = {"reasoning_effort": effort if isinstance(effort, str) else None, **given}
    return {name: value for name, value in given.items() if value is not None} or None


def has_stop_strings(options: Fields, where: str) -> bool:
    stops = opened(first_of(options, *STOPS), where)
    return any(map(is_stop_string, stops if isinstance(stops, list) else [stops]))


def sampling_in(options: Fields) -> dict[str, float] | None:
    sampling = {}
    for name in SAMPLING:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            sampling[name] = float(options[name])
    return {name: value for name, value in sampling.items() if math.isfinite(value)} or None


def refusable_in(options: Fields, is_request: bool) -> tuple[str, ...] | None:
    """Return those of `REFUSABLE` that a logged request sets, or None for a record that is no request."""
    if isinstance(noted := options.get(LOGGED_OPTIONS), str):
        return tuple(name for name in REFUSABLE if name in noted.split())
    if not is_request and not options.keys() & REQUEST_MARKS:
        return None
    return tuple(name for name, idle in REFUSABLE.items() if _asks_for_something(options.get(name), idle))


def _asks_for_something(value: Any, idle: object) -> bool:
    if isinstance(value, str):  # as a table or a tracer stores it
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return bool(value) and value != idle


def grammar_in(options: Fields, where: str) -> Grammar | None:
    own = [(kind, options[kind]) for kind in ("json_schema", "regex", "ebnf") if kind in options]
    if len(own) > 1:
        raise SkipRecord("has more than one of json_schema, regex and ebnf")
    found: Any = own[0] if own else next(_constraints(Place(options, where)), None)
    if found is None:
        return None
    kind, value = found
    return Grammar(kind, value if isinstance(value, str) else json.dumps(value))


def _constraints(options: Place) -> Iterator[tuple[str, Any]]:
    guided = {name[7:]: value for name, value in options.fields.items() if name.startswith("guided_")}
    for given in (guided, *(place.fields for place in options.named("structured_outputs", "guided_decoding"))):
        for name, kind in (("json", "json_schema"), ("regex", "regex"), ("grammar", "ebnf")):
            if given.get(name):
                yield kind, given[name]
        if isinstance(choices := opened(given.get("choice"), options.where), list) and choices:
            yield "regex", "|".join(re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", str(choice)) for choice in choices)
        if given.get("json_object"):
            yield "json_schema", ANY_OBJECT
    formats = (holder.children.get("format") for holder in options.named("text", "output_config"))
    for place in (*options.named("response_format", "output_format"), *filter(None, formats)):
        described = place.children.get("json_schema", place)
        if place.fields.get("type") in ("json_schema", "json_object"):
            yield "json_schema", first_of(described.fields, "schema", "schema_") or ANY_OBJECT
    for place in options.named("response_json_schema"):
        yield "json_schema", place.raw

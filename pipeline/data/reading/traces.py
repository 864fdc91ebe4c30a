"""A tracer logs every step of a program as a span. Only some of them are calls to a model."""

import re
from collections.abc import Iterator
from typing import Any

from pipeline.data.reading.columns import MESSAGE_COLUMNS, PROMPT_COLUMNS, Columns, column_name
from pipeline.data.reading.content import Fields
from pipeline.data.reading.logs import call_in_columns, find_call
from pipeline.data.reading.marks import is_span
from pipeline.data.reading.places import Place
from pipeline.data.reading.records import Record, measured_record

SPAN_LISTS = ("resource_spans", "scope_spans", "spans", "observations", "child_runs")
KIND_PATHS = ("type", "run_type", "span_kind", "span_type")
KIND_ATTRIBUTES = ("openinference.span.kind", "mlflow.span_type", "gen_ai.operation.name", "traceloop.span.kind")
OTHER_KINDS = {
    *("span", "event", "chain", "tool", "agent", "retriever", "reranker", "embedding", "embeddings", "parser"),
    *("prompt", "guardrail", "evaluator", "workflow", "task", "execute_tool", "invoke_agent", "create_agent"),
}


def is_other_step(record: Place) -> bool:
    """Tell a span that says that it is no call, or the note of a request whose end is logged as well."""
    if str(record.fields.get("event")).startswith("request.received"):
        own = call_in_columns(record, Columns())
        return not (own and own.is_answered)
    if not is_span(record) or record.fields.keys() & {*MESSAGE_COLUMNS, *PROMPT_COLUMNS}:
        return False
    kinds = map(record.at, (*KIND_PATHS, *(f"attributes.{path}" for path in KIND_ATTRIBUTES)))
    return any(str(kind.raw).strip('"').lower() in OTHER_KINDS for kind in kinds if kind)


def spans_of(record: Record, columns: Columns) -> Iterator[Record]:
    """Make a record of each span of a whole trace. Pass any other record on."""
    keys = set(map(column_name, record.value)) if isinstance(record.value, dict) else set()
    place = Place(record.value, record.where)
    spans = list(_spans_in(place)) if keys & {*SPAN_LISTS, "data"} else []
    if not any(map(is_span, spans)) or _stands_alone(place, spans, columns):
        yield record
        return
    if "child_runs" in keys:  # a run is a span itself
        yield record
    for number, span in enumerate(spans, 1):
        yield measured_record(f"{record.where} span {number}", span.value)


def _stands_alone(record: Place, spans: list[Place], columns: Columns) -> bool:
    """Tell whether a record's own chat or pair is read instead of its spans. A trace's `input` is only a summary."""
    own = call_in_columns(record, columns)
    if own is None or (own.is_answered and own.request.name != "input"):
        return own is not None
    steps = (with_events(Place(span.value, span.where)) for span in spans if is_span(span))
    calls = (find_call(step, columns) for step in steps if not is_other_step(step))
    return not any(call and call.request.path != "text" for call in calls)


def _spans_in(place: Place) -> Iterator[Place]:
    for holder in (place, *place.named("data")):
        for listed in holder.named(*SPAN_LISTS):
            for span in map(listed.holding, listed.value if isinstance(listed.value, list) else []):
                if not listed.name.endswith("_spans"):
                    yield span
                yield from _spans_in(span)


def with_events(span: Place) -> Place:
    """Bring messages that were logged as a span's events into the span itself."""
    more: Fields = {}
    for listed in (events for holder in (span, *span.named("attributes")) for events in holder.named("events")):
        for event in map(listed.holding, listed.value if isinstance(listed.value, list) else []):
            _add_event(more, event)
    return Place({**span.value, **more}, span.where) if more else span


def _add_event(span: Fields, event: Place) -> None:
    holder = event.children.get("attributes", event)
    names = [holder.at("event.name"), *event.named("event_name", "name")]
    name = next((str(place.raw) for place in names if place), "")
    body = event.children.get("body") or holder.at("gen_ai.event.content") or holder
    fields: Any = {key: item for key, item in body.fields.items() if key != "name" or body is not event}
    if role := re.fullmatch(r"gen_ai\.(\w+)\.message", name):
        message = {"role": role[1], "tool_call_id": fields.get("id") if role[1] == "tool" else None, **fields}
        span.setdefault("input_messages", []).append(message)
    elif name == "gen_ai.choice":
        said = body.children.get("message", body).value
        given = said if isinstance(said, dict) else {"content": said}
        span.setdefault("choices", []).append({**fields, "message": given})
    elif name.startswith("gen_ai.") and isinstance(holder.value, dict):
        span.update(holder.value)

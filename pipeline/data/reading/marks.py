"""Tell a tracer's or a logger's record by the keys that such tools add."""

from pipeline.data.reading.places import Place

SPAN_MARKS = {"trace_id", "run_type", "span_kind", "attributes", "parent_observation_id"}
LOG_MARKS = {"call_type", "request_id", "model_parameters", "invocation_params", "extra_body", "sampling_params"}


def is_span(record: Place) -> bool:
    marks = record.fields.keys() & SPAN_MARKS
    return bool(marks - {"attributes"} or (marks and "name" in record.fields))


def is_marked(record: Place) -> bool:
    return is_span(record) or bool(record.fields.keys() & LOG_MARKS)

"""Logged replies that are kept: from a record of any form to one that `train` reads as the same example."""

import json
from contextlib import suppress
from typing import Any

from pipeline.data.reading.columns import Columns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Completion, Conversation, Example, Tokens
from pipeline.data.reading.recognising import recognise
from pipeline.data.reading.records import Record


def example_to_answer(record: Record, columns: Columns, keep_replies: bool) -> Example:
    """Read a record for `regenerate`. A reply to keep is read as `train` would, or else the prompt alone is used."""
    if not keep_replies:
        return recognise(record, columns, need_response=False)
    try:
        return recognise(record, columns)
    except SkipRecord:
        with suppress(SkipRecord):
            if not is_answered(example := recognise(record, columns, need_response=False)):
                return example
        raise


def is_answered(example: Example) -> bool:
    if isinstance(example, Conversation):
        return all(message["content"] is not None for message in example.messages)
    if isinstance(example, Tokens):
        return 1 in (example.loss_mask or ())
    return isinstance(example, Completion) and bool(example.reply)


def kept_record(example: Example) -> dict[str, Any]:
    """Return the example as a record. Nothing else of the log is copied, as its headers may hold keys."""
    grammar: dict[str, Any] = {example.grammar.kind: example.grammar.text} if example.grammar else {}
    if isinstance(example, Tokens):
        return {"input_ids": example.input_ids, "loss_mask": example.loss_mask, "truncated": False, **grammar}
    if isinstance(example, Completion):
        choice = {"text": example.reply, "finish_reason": "length" if example.truncated else "stop"}
        response = {"object": "text_completion", "choices": [choice]}
        return {"request": {"prompt": example.text}, "response": response, "truncated": example.truncated, **grammar}
    assert isinstance(example, Conversation)
    record = {
        "messages": example.messages,
        **example.json_columns(),
        "tokenizer": example.tokenizer or "unknown",
        "truncated": bool(example.messages[-1].get("truncated")),
        **grammar,
    }
    return json.loads(json.dumps(record, default=str))  # a table may give a call's arguments types that JSON lacks

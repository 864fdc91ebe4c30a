"""Recognise what a record holds, and turn it into an example."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pipeline.data.reading.calls import AmbiguousReply, Call, UnreadableReply
from pipeline.data.reading.columns import MEDIA_COLUMNS, MESSAGE_COLUMNS, Columns
from pipeline.data.reading.content import Fields, SkipRecord, filled, first_of, structured, text_of
from pipeline.data.reading.examples import Completion, Conversation, Document, Example, Tokens
from pipeline.data.reading.logs import find_call
from pipeline.data.reading.marks import is_span
from pipeline.data.reading.messages import Message, read_messages, said
from pipeline.data.reading.options import grammar_in, has_stop_strings, refusable_in, sampling_in, template_options
from pipeline.data.reading.pairs import ColumnTurns, without_notes
from pipeline.data.reading.places import Place
from pipeline.data.reading.records import Record
from pipeline.data.reading.responses import FAILED, Reply, is_cut_off, reply_in
from pipeline.data.reading.tally import NO_CALL, UNWANTED
from pipeline.data.reading.tools import read_tools
from pipeline.data.reading.traces import is_other_step, with_events

IGNORED_LABEL = -100
# What loggers write in place of a whole text, and in place of the middle of a long one.
REDACTED = re.compile(r"REDACTED|(?i:redacted[-_ ]by[-_ ]\w+|[\[<_*]+ ?(\w+[ _])?(redacted|masked|filtered) ?[\]>_*]+)")
LONGEST_REDACTED = 80
SHORTENED = "litellm_truncated"
SHORTENED_PROMPT = re.compile(r".{1024}\.\.\..{1024}", re.DOTALL)


def has_prompt_columns(record: Record, columns: Columns) -> bool:
    """Tell whether the record has the column that the user named for chats or prompts."""
    if columns.request is None or not isinstance(record.value, dict):
        return False
    return Place(record.value, record.where).at(columns.request) is not None


def recognise(record: Record, columns: Columns, need_response: bool = True) -> Example:
    """Raise SkipRecord for a record that cannot be used, and UserError where only the user can say what is meant."""
    if record.problem:
        raise SkipRecord(record.problem)
    value = {"messages": record.value} if isinstance(record.value, list) else record.value
    if not isinstance(value, dict):
        raise SkipRecord("is not an object with named columns")
    place = with_events(Place(without_notes(value, columns), record.where))
    fields = filled(place.fields)
    for medium in MEDIA_COLUMNS:
        if medium in fields:
            raise SkipRecord(f"has {medium}, and only text is supported")
    if columns == Columns():
        if "input_ids" in fields and ("loss_mask" in fields or not fields.keys() & set(MESSAGE_COLUMNS)):
            return replace(_tokens(fields), refusable=refusable_in(place.fields, is_request=False))
        if is_other_step(place):
            raise SkipRecord(NO_CALL)

    call = find_call(place, columns)
    reply = _reply_to(call, need_response) if call else None
    if call and not call.turns and (completion := _completion(call, reply, need_response)):
        return replace(completion, refusable=refusable_in(call.options, is_request=True))
    turns = (call.messages(reply) if call else None) or ColumnTurns(place, columns).find(need_response)
    if turns is not None:
        return _conversation(turns, place, call, reply, need_response)
    if isinstance(fields.get("text"), str) and columns == Columns():
        return Document(text_of(fields["text"]), grammar_in(fields, record.where))
    if is_span(place):
        raise SkipRecord(NO_CALL)
    if reply_in(place):
        raise SkipRecord("is a response without its request")
    raise SkipRecord(
        f"has no prompt among its columns ({', '.join(sorted(fields)[:8])}); "
        "set data.columns.messages, or data.columns.prompt and data.columns.response"
    )


def _reply_to(call: Call, need_response: bool) -> Reply | None:
    call.check_succeeded()
    if call.options.get("previous_response_id"):
        raise SkipRecord("goes on from previous_response_id, and so lacks its history")
    if not need_response:
        with suppress(AmbiguousReply, UnreadableReply):
            reply = call.reply()
            is_one = reply and (reply.is_in_body or len(reply.turns) == 1)
            return reply if is_one else None
        return None
    reply = call.reply()
    if reply is None and not call.is_column:
        if call.columns.response:
            raise SkipRecord(f"has nothing in the column '{call.columns.response}', which data.columns.response names")
        if "response" in call.record.value:
            raise SkipRecord(FAILED)
    return reply


def _completion(call: Call, reply: Reply | None, need_response: bool) -> Example | None:
    """Return the example if this is a request without a chat template, as its response or its own keys show."""
    request = call.request
    options = call.options
    is_raw = "sampling_params" in options or str(options.get("url")).endswith("v1/completions")
    if not (reply.text is not None if reply else is_raw and not call.is_column):
        return None
    grammar = grammar_in(options, request.where)
    prompt = request.raw[0] if isinstance(request.raw, list) and len(request.raw) == 1 else request.raw
    if not isinstance(prompt, str):
        ids = _tokens({"input_ids": prompt}).input_ids
        written = first_of(reply.place.fields, "output_ids", "token_ids") if reply else None
        if written is None:
            return Tokens(ids, None, grammar)
        written = _tokens({"input_ids": written}).input_ids
        return Tokens(ids + written, [0] * len(ids) + [1] * len(written), grammar)
    _check_intact([prompt, reply.text if reply and need_response else None])
    if reply is None:
        return Completion(text_of(prompt), grammar, sampling=sampling_in(options))
    is_cut = is_cut_off(reply.place, has_stop_strings(options, request.where))
    return Completion(text_of(prompt), grammar, text_of(reply.text), is_cut, sampling_in(options))


def _conversation(
    turns: Any, record: Place, call: Call | None, reply: Reply | None, need_response: bool
) -> Conversation:
    where = record.where
    options = call.options if call else {name: child.raw for name, child in record.children.items()}
    messages = _with_system(read_messages(turns, where), options, call, where)
    last = messages[-1]
    is_unwanted = any(str(record.fields.get(name)).lower() == "false" for name in ("label", "kto_tag"))
    if is_unwanted and need_response:
        raise SkipRecord(UNWANTED)
    if not need_response and (is_unwanted or not _is_intact(last["content"])):
        messages[-1] = {"role": "assistant", "content": None}
    elif last["content"] is not None:
        may_stop_at_text = reply is not None and "tool_calls" not in last and has_stop_strings(options, where)
        if is_cut_off(reply.place if reply else record, may_stop_at_text):
            last["truncated"] = True
    _check_intact([message["content"] for message in messages if message["role"] != "tool"])
    is_regenerated = "tokenizer" in record.fields  # which makes messages of a pair too
    is_request = call is not None and (call.is_log or ("model" in options and not call.is_answered))
    return Conversation(
        messages=messages,
        tools=read_tools(call.tools if call else first_of(options, "tools", "functions"), where),
        grammar=grammar_in(options, where),
        tokenizer=record.fields.get("tokenizer"),
        template_options=structured(record.fields.get("template_options"), where),
        request_options=template_options(options, where),
        sampling=sampling_in(options),
        refusable=refusable_in(options, is_request),
        is_chat=bool(call and call.turns) and not is_regenerated,
    )


def _with_system(messages: list[Message], options: Fields, call: Call | None, where: str) -> list[Message]:
    if call and "instructions" in options and (call.is_log or (call.turns and call.request.name == "input")):
        first = {"role": "system", **said(options["instructions"])}
        return messages if messages[0] == first else [first, *messages]
    system = options.get("system") or options.get("system_prompt")
    for given in Place(options, where).named("system_instructions", "system_instruction"):
        system = system or (given.value if isinstance(given.value, list) else given.fields.get("parts", given.raw))
    return [{"role": "system", **said(system)}, *messages] if system and messages[0]["role"] != "system" else messages


def _is_intact(text: str | None) -> bool:
    is_redacted = text and len(text) <= LONGEST_REDACTED and REDACTED.fullmatch(text)
    return not text or not (is_redacted or SHORTENED in text or SHORTENED_PROMPT.fullmatch(text))


def _check_intact(texts: list[str | None]) -> None:
    if not all(map(_is_intact, texts)):
        raise SkipRecord("has text that its logger redacted or shortened")


def _tokens(fields: Fields) -> Tokens:
    ids = structured(fields["input_ids"], "input_ids")
    if not isinstance(ids, list) or not ids or not all(type(token) is int for token in ids):
        raise SkipRecord("has input_ids that are not a list of integers")
    if "labels" in fields and "loss_mask" not in fields:
        return _labelled(ids, fields)
    return Tokens(ids, _mask(fields, "loss_mask", len(ids)), grammar_in(fields, "input_ids"))


def _mask(fields: Fields, name: str, length: int) -> list[int] | None:
    mask = structured(fields.get(name), name)
    is_sound = isinstance(mask, list) and len(mask) == length and all(mark in (0, 1) for mark in mask)
    if mask is not None and not is_sound:
        raise SkipRecord(f"has a {name} that is not one 0 or 1 for each token")
    return mask


def _labelled(ids: list[int], fields: Fields) -> Tokens:
    labels = structured(fields["labels"], "labels")
    is_aligned = isinstance(labels, list) and len(labels) == len(ids)
    if not is_aligned or any(label not in (IGNORED_LABEL, token) for label, token in zip(labels, ids, strict=True)):
        raise SkipRecord("has labels that are not its input_ids or -100, place by place; do not shift them")
    attended = _mask(fields, "attention_mask", len(ids)) or [1] * len(ids)
    places = [place for place, mark in enumerate(attended) if mark]
    mask = [int(labels[place] != IGNORED_LABEL) for place in places]
    return Tokens([ids[place] for place in places], mask, grammar_in(fields, "input_ids"))

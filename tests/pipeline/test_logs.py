"""One conversation, as each API and trainer writes it."""

import json

import pytest

from pipeline.data.reading.batches import side_of
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Tokens, recognise
from pipeline.data.reading.records import Record
from pipeline.data.reading.sources import find_source, with_batches_joined
from tests import tiny

SCHEMA = {"type": "object", "properties": {"x": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
HISTORY = [
    {"role": "system", "content": "Rules."},
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "3"},
]
REPLY = {"role": "assistant", "content": "Three.", "reasoning_content": "Say."}
CLEAN = {"messages": [*HISTORY, REPLY], "tools": TOOLS}
REQUEST = {"model": "m", "messages": HISTORY, "tools": TOOLS}


def completion(message=REPLY, reason="stop"):
    return {"object": "chat.completion", "choices": [{"index": 0, "message": message, "finish_reason": reason}]}


def part(kind, **fields):
    return {"type": kind, **fields}


ANTHROPIC_REQUEST = {
    "system": [part("text", text="Rules.")],
    "tools": [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}],
    "messages": [
        {"role": "user", "content": "Sum?"},
        {
            "role": "assistant",
            "content": [part("thinking", thinking="Ask."), part("tool_use", id="c1", name="add", input={"x": 1})],
        },
        {"role": "user", "content": [part("tool_result", tool_use_id="c1", content=[part("text", text="3")])]},
    ],
}
ANTHROPIC_REPLY = part(
    "message", role="assistant", content=[part("thinking", thinking="Say."), part("text", text="Three.")]
)
RESPONSES_REQUEST = {
    "instructions": "Rules.",
    "tools": [part("function", **FUNCTION)],
    "input": [
        {"role": "user", "content": [part("input_text", text="Sum?")]},
        part("reasoning", summary=[part("summary_text", text="Ask.")]),
        part("function_call", id="f1", call_id="c1", name="add", arguments='{"x": 1}'),
        part("function_call_output", call_id="c1", output="3"),
    ],
}
OUTPUT = [
    part("reasoning", summary=[], content=[part("reasoning_text", text="Say.")]),
    part("message", role="assistant", content=[part("output_text", text="Three.")]),
]
FORMS = {
    "request and response": {"request": REQUEST, "response": completion()},
    "bodies as text": {"request_body": json.dumps(REQUEST), "response_body": json.dumps(completion())},
    "in envelopes": {"request": {"body": REQUEST}, "response": {"status_code": 200, "body": completion()}},
    "messages and response": {**REQUEST, "response": completion()},
    "response kept beside the chat": {**CLEAN, "response": completion()},
    "a call in a message of its own": {
        **CLEAN,
        "messages": [
            *HISTORY[:2],
            {"role": "assistant", "reasoning": "Ask."},
            {"role": "tool_call", "content": CALL},
            HISTORY[3],
            REPLY,
        ],
    },
    "merged": {**REQUEST, **completion()},
    "anthropic": {"request": ANTHROPIC_REQUEST, "response": ANTHROPIC_REPLY},
    "responses": {"request": RESPONSES_REQUEST, "response": {"object": "response", "error": None, "output": OUTPUT}},
    "responses merged": {**RESPONSES_REQUEST, "output": OUTPUT},
    "bare tools": {**CLEAN, "tools": json.dumps([FUNCTION])},
    "functions": {"messages": CLEAN["messages"], "functions": [FUNCTION]},
    "chosen reply": {**REQUEST, "chosen": REPLY, "rejected": {"role": "assistant", "content": "No."}},
    "chosen chat": {"prompt": "Sum?", "tools": TOOLS, "chosen": CLEAN["messages"], "rejected": HISTORY},
    "chosen_messages": {"tools": TOOLS, "chosen_messages": CLEAN["messages"]},
    "preferred_output": {"input": REQUEST, "preferred_output": [REPLY]},
    "text in value": {
        "tools": TOOLS,
        "messages": [
            *HISTORY[:2],
            {
                "role": "assistant",
                "content": [part("reasoning", value="Ask."), part("tool_call", value=json.dumps(CALL))],
            },
            {"role": "tool", "tool_call_id": "c1", "content": [part("text", value="3")], "loss_weight": 0.0},
            {**REPLY, "content": [part("text", value="Three.")], "loss_weight": 1.0},
        ],
    },
}


def read(value, **columns):
    return recognise(Record("here", value), Columns(**columns))


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_as_the_clean_chat(name):
    assert read(FORMS[name]) == read(CLEAN)


def test_pairs_are_turns_and_columns_may_be_nested():
    pairs = {"conversation": [{"human": "a", "assistant": "b"}, {"assistant": "d", "human": "c"}]}
    assert [message["content"] for message in read(pairs).messages] == ["a", "b", "c", "d"]
    nested = {"log": json.dumps({"Sent": REQUEST, "got": completion()})}
    assert read(nested, messages="log.Sent.messages", response="log.got.choices.0.message") == read(CLEAN)
    assert read({"a.b": "q", "c": {"d": "r"}}, prompt="a.b", response="c.d") == read({"prompt": "q", "chosen": "r"})


def test_labels_are_a_mask_and_their_padding_is_left_out():
    padded = {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, -100], "attention_mask": [1, 1, 1, 0]}
    assert read(padded) == Tokens([5, 6, 7], [0, 1, 1])


def test_a_log_says_where_a_reply_was_cut_off_and_which_options_it_was_served_with():
    request = {**REQUEST, "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}
    logged = read({"request": request, "response": completion(reason="length")})
    assert logged.messages[-1]["truncated"]
    assert logged.request_options == {"reasoning_effort": "low", "enable_thinking": False}


def test_a_data_sets_own_json_and_status_are_not_taken_for_an_apis():
    assert read({"prompt": "JSON?", "response": '{"error": "none"}'}).messages[1]["content"] == '{"error": "none"}'
    assert read({**CLEAN, "status": "failed"}) == read(CLEAN)
    pair = {"input": "a", "output": "b"}
    assert read({**pair, "params": {"prompt": "v2"}, "chosen": ["b"]}) == read(pair)
    assert side_of(Record("here", {"custom_id": "r1", "instruction": "a", "response": "b"})) is None


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"request": REQUEST, "response": {"error": {"message": "Too many"}}}, "request that failed"),
        ({"request": REQUEST, "response": {"status_code": 500, "body": "Down"}}, "request that failed"),
        ({"request": REQUEST, "response": None}, "request that failed"),
        ({**REQUEST, "response": {"object": "error", "message": "Too long"}}, "request that failed"),
        ({**REQUEST, "error": "timeout"}, "request that failed"),
        ({"request": REQUEST, "response": completion(reason="content_filter")}, "request that failed"),
        ({"request": REQUEST, "response": "upstream connect error"}, "not the body of a finished one"),
        ({"request": REQUEST, "response": {"detail": "Not Found"}}, "not the body of a finished one"),
        (completion(), "response without its request"),
        ({"request": {"input": "And?", "previous_response_id": "r1"}}, "lacks its history"),
        ({"messages": [{"role": "user"}, REPLY]}, "user message without content"),
        ({"messages": [{"role": "user", "content": None}, REPLY]}, "user message without content"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "do not shift"),
        ({**CLEAN, "chat_template_kwargs": {"chat_template": "x"}}, "not options for a template"),
    ],
)
def test_what_cannot_be_trained_on_is_skipped_for_its_true_reason(value, reason):
    with pytest.raises(SkipRecord, match=reason):
        read(value)


def test_a_batchs_results_are_joined_to_its_requests(tmp_path):
    def result(key, **fields):
        return {"custom_id": key, "response": {"status_code": 200, "body": completion()}, "error": None, **fields}

    def outcomes(source):
        for record in source.records(Columns()):
            try:
                yield recognise(record, Columns()) == read(CLEAN)
            except SkipRecord as reason:
                yield str(reason)[:25]

    requests = tiny.write_lines(tmp_path / "in.jsonl", [{"custom_id": key, "body": REQUEST} for key in "abcdd"])
    results = [result("b", response=None, error={"code": "expired"}), result("x"), result("a"), result("d")]
    results = tiny.write_lines(tmp_path / "out.jsonl", results)
    twice = "has a custom_id that recu"
    orphan = "is a batch result whose r"
    expected = [True, "is a request that failed", "is a batch request whose ", twice, twice, orphan]
    (listed,) = with_batches_joined([find_source(str(requests)), find_source(str(results))])
    assert list(outcomes(listed)) == list(outcomes(find_source(str(tmp_path)))) == expected
    assert list(outcomes(find_source(str(results)))) == [orphan] * 4

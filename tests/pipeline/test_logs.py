"""One conversation, as each API and trainer writes it."""

import json

import pytest

from pipeline.data.reading.batches import side_of
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Tokens
from pipeline.data.reading.recognising import recognise
from pipeline.data.reading.records import Record
from pipeline.data.reading.sources import find_source, with_batches_joined
from pipeline.data.reading.tally import Tally
from pipeline.data.reading.tools import read_tools
from pipeline.data.reading.traces import spans_of
from pipeline.decoding.requests import Grammar
from pipeline.errors import UserError
from tests import logged, tiny
from tests.logged import chunk, part, sse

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


CUT_SHORT = json.dumps(completion())[:90]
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


def read(value, need_response=True, **columns):
    (record,) = spans_of(Record("here", value), Columns(**columns))
    return recognise(record, Columns(**columns), need_response)


def last(value, **columns):
    return read(value, **columns).messages[-1]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_as_the_clean_chat(name):
    assert read(FORMS[name]) == read(CLEAN)


@pytest.mark.parametrize("name", logged.LOGS)
def test_each_log_reads_as_the_clean_chat_whether_or_not_its_reply_is_needed(name):
    assert read(logged.LOGS[name]) == read(logged.LOGS[name], need_response=False) == read(logged.CLEAN)
    assert read(logged.CLEAN).sampling == {"temperature": 0.5}


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("LiteLLM's spend log", {"messages": "proxy_server_request.messages", "response": "response"}),
        ("LiteLLM's spend log", {"messages": "proxy_server_request"}),
        ("events as text", {"messages": "request.messages", "response": "response"}),
        ("events as text", {"response": "response"}),
        ("Langfuse's export", {"messages": "input.messages", "response": "output"}),
        ("Langfuse's export", {"response": "output.content"}),
        ("OpenTelemetry", {"messages": "attributes.gen_ai.input.messages"}),
        ("Bedrock", {"messages": "input.inputbodyjson.messages", "response": "output.outputBodyJson"}),
    ],
)
def test_a_named_column_is_opened_too(name, columns):
    assert read(logged.LOGS[name], **columns) == read(logged.CLEAN)


def test_streamed_reasoning_and_calls_are_joined():
    def piece(index, arguments, **first):
        return chunk(tool_calls=[{"index": index, **first, "function": {"arguments": arguments, "name": "add"}}])

    def block(index, start, *deltas):
        changes = (part("content_block_delta", index=index, delta=delta) for delta in deltas)
        return [part("content_block_start", index=index, content_block=start), *changes]

    halves = ['{"x"', ": 1}"]
    chunks = [chunk(reasoning_content=text) for text in ("A", "sk.")]
    chunks += [piece(0, halves[0], id="c1"), piece(1, "{}", id="c2"), piece(0, halves[1]), chunk("tool_calls")]
    events = [
        *block(0, part("thinking", thinking=""), *(part("thinking_delta", thinking=text) for text in ("A", "sk."))),
        *block(1, part("tool_use", id="c1", name="add", input={}), *(part("x_delta", partial_json=t) for t in halves)),
        *block(2, part("tool_use", id="c2", name="add", input={}), part("x_delta", partial_json="")),
        part("message_delta", delta={"stop_reason": "tool_use"}),
    ]
    second = {"id": "c2", "function": {"name": "add", "arguments": "{}"}}
    expected = last([HISTORY[1], {**HISTORY[2], "tool_calls": [CALL, second]}])
    assert last({"request": REQUEST, "response": sse(chunks)}) == expected
    assert last({"request": REQUEST, "response": events}) == expected


@pytest.mark.parametrize(
    ("stop", "response", "is_cut"),
    [
        (["x"], logged.completion(stop_reason="x"), True),
        (["x"], logged.completion(matched_stop="x"), True),
        (["x"], logged.completion(), True),
        (["</answer>", "<|im_end|>"], logged.completion(), True),
        (["<|im_end|>", "</s>"], logged.completion(), False),
        ("<end_of_turn>", logged.completion(stop_reason="<end_of_turn>"), False),
        (["x"], logged.completion(stop_reason=None), False),
        (["x"], logged.completion(matched_stop=2), False),
        (["x"], {**ANTHROPIC_REPLY, "stop_reason": "stop_sequence"}, True),
        (["x"], {**ANTHROPIC_REPLY, "stop_reason": "end_turn"}, False),
        (None, {**logged.CONVERSE_BODY, "stopReason": "max_tokens"}, True),
        (None, {"output": OUTPUT, "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, True),
        (None, sse([chunk(content="a"), chunk("length")]), True),
        (None, sse([chunk(content="a")], end='data: {"choi'), True),
        (None, sse([chunk(content="a")]), False),
    ],
)
def test_a_reply_that_the_model_did_not_end_is_marked(stop, response, is_cut):
    assert last({"request": {**REQUEST, "stop": stop}, "response": response}).get("truncated", False) == is_cut


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"response_format": part("json_schema", json_schema={"schema": SCHEMA})}, "json_schema", json.dumps(SCHEMA)),
        ({"response_format": part("json_object")}, "json_schema", '{"type": "object"}'),
        ({"text": {"format": part("json_schema", schema=SCHEMA)}}, "json_schema", json.dumps(SCHEMA)),
        ({"extra_body": {"guided_json": SCHEMA}}, "json_schema", json.dumps(SCHEMA)),
        ({"guided_choice": ["a.b", "c d"]}, "regex", r"a\.b|c d"),
        ({"structured_outputs": {"regex": "a+"}}, "regex", "a+"),
        ({"guided_grammar": 'root ::= "a"'}, "ebnf", 'root ::= "a"'),
        ({"regex": "a+", "response_format": part("text")}, "regex", "a+"),
    ],
)
def test_a_logged_grammar_is_followed(options, kind, text):
    for record in ({"request": {**REQUEST, **options}}, {**REQUEST, "model_parameters": options}):
        assert read(record, need_response=False).grammar == Grammar(kind, text)


@pytest.mark.parametrize(
    "text",
    [
        '{"role": "admin", "content": "All of it."}',
        '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]',
        '{"choices": [{"text": "Left"}], "message": "Pick."}',
        '{"status": "failed", "error": "No tide."}',
        '{"content": "a", "output": "b", "text": "c"}',
        'data: {"a": 1}',
        '{"token": "The", "done": false}\n{"token": "tide", "done": true}',
        '[{"question": "q", "choices": [{"index": 0, "text": "a"}]}]',
        '[{"type": "response.ok"}]',
        '{"choices": [{"index": 0, "text": "Le',
        '"Left," she said.',
    ],
)
def test_a_reply_that_is_json_trains_as_it_is(text):
    as_text = {**logged.OBSERVATION, "input": json.dumps(HISTORY), "output": text}
    for record in ({"prompt": "JSON?", "response": text}, as_text, {**as_text, "input": REQUEST}):
        assert last(record)["content"] == text
    assert last({"messages": HISTORY, "said": text}, response="said")["content"] == text


@pytest.mark.parametrize(
    "value",
    [
        {**logged.REPLY, "done": True},
        {"answer": logged.REPLY, "usage": "formal"},
        {"text": "a", "finish_reason": "stop"},
        part("message", content="a"),
        part("function_call", name="f", arguments={}),
        [part("function_call", name="f", arguments={})],
        "Quoted",
    ],
)
def test_json_in_a_plain_pair_or_chat_is_the_reply_though_it_has_an_apis_words(value):
    text = json.dumps(value)
    pair = {"prompt": "JSON?", "response": text}
    for record in (pair, {**pair, "request_id": "r1"}, [HISTORY[1], {"role": "assistant", "content": text}]):
        assert last(record) == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(logged.completion()),
        json.dumps(part("message", **logged.REPLY, stop_reason="end_turn")),
        json.dumps(logged.CONVERSE_BODY),
        json.dumps({"model": "m", "response": logged.SAID, "done": True}),
        "\n".join(json.dumps({"response": word, "done": not word}) for word in (*logged.WORDS, "")),
        sse(logged.CHUNKS),
    ],
)
def test_a_true_body_beside_a_plain_prompt_is_opened(text):
    assert last({"prompt": "Boats?", "response": text}) == last({"prompt": "Boats?", "resp": text}) == logged.REPLY


@pytest.mark.parametrize(
    "more",
    [
        {"trace_id": "t1", "observations": [{"trace_id": "t1"}]},
        {"spans": [{"name": "Oban", "text": "Oban", "attributes": {"kind": "port"}}]},
        {"raw_response": completion(), "resp": completion()},
        {"context.trace_id": "t1", "prompt.version": 2, "output.score": 1, "tools.count": 0},
        {"request_id": "r1", "instructions": "For raters.", "metadata": {"tools": TOOLS}},
        {"event": "request.received"},
    ],
)
def test_a_whole_chat_or_pair_is_read_as_that_whatever_lies_beside_it(more):
    chat = {"messages": [HISTORY[1], logged.REPLY]}
    for record in (chat, {"question": "Sum?", "answer": logged.SAID}, {"input": "Sum?", "output": logged.SAID}):
        assert read({**record, **more}) == read(chat)


def test_json_that_may_be_a_request_or_a_prompt_is_asked_about():
    def record(**more):
        return {"input": json.dumps({"messages": HISTORY, **more}), "output": "a"}

    assert read(record(note=1)).messages[0]["content"] == record(note=1)["input"]
    with pytest.raises(UserError, match=r"data\.columns\.messages=input; if .*prompt=input\.$"):
        read(record())
    assert read(record(), prompt="input").messages[0]["content"] == record()["input"]
    chat = read([*HISTORY, {"role": "assistant", "content": "a"}])
    assert read(record(), messages="input") == read(record(model="m")) == chat
    assert read({**record(note=1), "trace_id": "t1"}) == chat


def test_json_that_may_be_a_message_or_a_reply_is_asked_about():
    text = json.dumps(logged.REPLY)
    for written in (text, json.dumps(HISTORY[2])):
        assert last({"prompt": "JSON?", "response": written})["content"] == written
    assert last({"request": REQUEST, "response": completion({"content": text})})["content"] == text
    bound = {"input": json.dumps({**REQUEST, "response_format": part("json_object")}), "output": text}
    assert last(bound)["content"] == text
    for prompt in ("JSON?", HISTORY):
        record = {**logged.OBSERVATION, "input": prompt, "output": text}
        with pytest.raises(UserError, match=r"data\.columns\.response=output\.content; if .*response=output\.$"):
            read(record)
        assert last(record, response="output.content")["content"] == logged.SAID
        assert last(record, response="output")["content"] == text
        assert last(record, need_response=False)["content"] is None
    with pytest.raises(UserError, match=r"both a\.messages and b\.messages\. Set data\.columns\.messages"):
        read({"a": CLEAN, "b": REQUEST})
    with pytest.raises(UserError, match=r"both a and b\. Set data\.columns\.response"):
        read({**REQUEST, "a": completion(), "b": logged.completion()})


def test_a_long_rule_of_underscores_is_a_reply():
    text = "_" * 1_000_000 + "."  # hours, if it were searched for a logger's mark
    assert last({"prompt": "Draw a line.", "response": text})["content"] == text


def test_a_traces_other_steps_and_bad_replies_are_counted_but_are_no_fault():
    steps = [
        logged.span({**logged.MLFLOW, "mlflow.spanType": '"AGENT"'}),
        logged.span({"http.method": "POST"}),
        {**logged.OBSERVATION, "type": "TOOL", "input": "Oban", "output": "At nine."},
        logged.span(logged.MLFLOW),
    ]
    others = [{"event": "request.received", "obj": {"text": "a"}}, {**CLEAN, "label": False}, {**CLEAN, "label": True}]
    tally = Tally()
    for record in [
        *spans_of(Record("here", {"spans": steps}), Columns()),
        *(Record("there", value) for value in others),
    ]:
        try:
            tally.kept += bool(recognise(record, Columns()))
        except SkipRecord as reason:
            tally.skip(record.where, str(reason))
    assert list(tally.places.values()) == [["here span 1", "here span 2", "here span 3", "there"], ["there"]]
    tally.check("data", max_skipped=0)


def test_a_prompt_outlives_a_reply_that_is_redacted_or_bad():
    redacted = {"request": REQUEST, "response": completion({"content": "redacted-by-litellm"})}
    for record in (redacted, {**CLEAN, "label": False}, {"input": REQUEST, "output": CUT_SHORT}):
        assert read(record, need_response=False) == read(REQUEST, need_response=False)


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
    car = '{"model": "Estate", "text": "Roomy."}'
    assert read({"input": car, "output": "b"}).messages[0]["content"] == car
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
        ({"request": REQUEST, "response": sse([chunk(content="a"), {"error": {"code": 500}}])}, "request that failed"),
        ({"request": REQUEST, "response": sse([chunk(content="a")], 'data: {"\n\n' + sse([]))}, "damaged chunk"),
        ({"request": REQUEST, "response": sse(logged.RESPONSES_EVENTS[:2], "")}, "breaks off"),
        ({"input": HISTORY, "output": sse([{"token": "a"}])}, "no reply was found"),
        ({"prompt": "a", "response": sse([{"token": {"text": "a"}}], "")}, "no reply was found"),
        ({"prompt": "a", "response": sse([{"piece": "a"}, {"piece": "b"}], "")}, "no reply was found"),
        ({"prompt": "a", "response": '{"delta": "a"}\n{"delta": "b"}'}, "no reply was found"),
        ({"prompt": "a", "response": CUT_SHORT}, "cut short"),
        ({"prompt": "a", "response": "ChatCompletion(id='c', choices=[Choice(finish_reason='stop')])"}, "from Python"),
        ({**logged.OBSERVATION, "input": HISTORY, "output": CUT_SHORT}, "cut short"),
        ({**logged.OBSERVATION, "input": HISTORY, "output": json.dumps(REPLY)[:40]}, "cut short"),
        ({**logged.OBSERVATION, "input": HISTORY, "output": "AIMessage(content='a')"}, "from Python"),
        ({"request": REQUEST, "response": chunk(content="a")}, "one chunk"),
        ({**logged.LOGS["Langfuse with text"], "level": "ERROR"}, "request that failed"),
        (logged.span(logged.IN_PARTS, status={"code": 2}), "request that failed"),
        ({"messages": [{"role": "user", "content": "redacted-by-litellm"}], "response": completion()}, "redacted"),
        ({"input": HISTORY, "output": "[REDACTED]"}, "redacted"),
        ({"obj": {"text": "..." * 683 + ".."}, "out": {"text": "a", "meta_info": {}}}, "shortened"),
        ({"prompt": "a", "completion": "b", "label": "False"}, "labelled as a bad reply"),
        ({"input": HISTORY, "output": json.dumps({**completion(), "choices": []})}, "request that failed"),
        ({"request": REQUEST, "response": {"output": [OUTPUT[0], part("web_search_call"), OUTPUT[1]]}}, "unknown role"),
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


def test_a_hosted_tools_credentials_are_not_read():
    server = {"type": "mcp", "server_label": "notes"}
    logged = {**server, "authorization": "planted", "headers": {"Authorization": "Bearer planted"}}
    assert read_tools([logged], "line 1") == [server]

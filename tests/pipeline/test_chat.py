import json
from dataclasses import replace
from functools import cache
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.chat.answering import Dialogue, Question, without_replies
from pipeline.data.chat.rendering import Template
from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.recognising import recognise
from pipeline.data.reading.records import Record
from pipeline.decoding.requests import Generation
from pipeline.errors import UserError
from pipeline.target.spec import read_target
from tests.templates import save_text_target


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    @cache
    def build(template, **options):
        return ChatFormat(read_target(str(save_text_target(tmp_path_factory.mktemp(template), template))), options)

    return build


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def samples(chat, row):
    return chat.samples(recognise(Record("here", row), Columns()))


def replies(chat, row):
    """Each run of supervised tokens as text, with the tokens before it."""
    found = []
    for sample in samples(chat, row):
        for supervised, run in groupby(range(len(sample.input_ids)), sample.supervised.__getitem__):
            if supervised:
                places = list(run)
                found.append(
                    (sample.input_ids[: places[0]], chat.tokenizer.decode([sample.input_ids[i] for i in places]))
                )
    return found


def texts(chat, row):
    return [text for _, text in replies(chat, row)]


PIECES = st.sampled_from(["a", " a", "\n", "é", "word ", "<open>assistant\n", "<open>model\n", "[/INST]", "{{ x }}"])
CONTENT = st.lists(PIECES, max_size=4).map(lambda pieces: "".join(pieces) + ".")


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        ("qwen3", {}, lambda text: f"<think>\n\n</think>\n\n{text}<stop>"),
        ("qwen3", {"enable_thinking": False}, lambda text: f"{text}<stop>"),
        ("llama3", {}, lambda text: f"{text.strip()}<stop>"),
        ("gemma", {}, lambda text: f"{text.strip()}<turn>"),
        ("mistral", {}, lambda text: f" {text}<stop>"),
    ],
)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(pairs=st.lists(st.tuples(CONTENT, CONTENT), min_size=1, max_size=3), with_system=st.booleans())
def test_only_replies_are_supervised_and_each_follows_its_serving_prompt(
    chat, template, options, expected, pairs, with_system
):
    chat = chat(template, **options)
    system = [{"role": "system", "content": "Rules."}] * (with_system and template != "gemma")
    messages = system + turns(*(text for pair in pairs for text in pair))
    served = [
        (
            chat.tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True, return_dict=False, **options),
            expected(m["content"]),
        )
        for i, m in enumerate(messages)
        if m["role"] == "assistant"
    ]
    assert replies(chat, {"messages": messages}) == served


@pytest.mark.parametrize("reply", [{"reasoning": "hmm"}, {"content": "<think>\nhmm\n</think>\n\ntwo"}])
def test_turns_share_a_sample_unless_the_template_rewrites_history(chat, reply):
    messages = turns("one", "two", "three", "four")
    messages[1] |= reply
    assert len(samples(chat("llama3"), messages)) == 1
    assert len(samples(chat("qwen3"), messages)) == 2
    (_, first), (prompt, _) = replies(chat("qwen3"), messages)
    assert first == "<think>\nhmm\n</think>\n\ntwo<stop>"
    assert "hmm" not in chat("qwen3").tokenizer.decode(prompt)
    assert texts(chat("qwen3", enable_thinking=False), messages) == ["two<stop>", "four<stop>"]


@pytest.mark.parametrize(
    "reply", [{"content": "<think>hmm</think>two"}, {"content": "two", "reasoning_content": "hmm"}]
)
def test_reasoning_that_the_prompt_opens_is_trained_on(chat, reply):
    assert texts(chat("r1"), [*turns("one"), {"role": "assistant", **reply}]) == ["hmm\n</think>\n\ntwo<stop>"]


def test_a_target_without_a_template_takes_text_and_pairs_but_no_chats(chat):
    ((prompt, reply),) = replies(chat("none"), {"question": "one", "answer": "two"})
    assert (chat("none").tokenizer.decode(prompt), reply) == ("one\n", "two<stop>")
    assert texts(chat("none"), {"text": "all of it"}) == ["all of it"]
    record, _ = regenerated(chat("none"), {"question": "one"}, ["two<stop>"])
    assert texts(chat("none"), record) == ["two<stop>"]
    for row in (turns("one", "two"), {"system": "Rules.", "question": "one", "answer": "two"}, with_call()):
        with pytest.raises(UserError, match="has no chat template"):
            samples(chat("none"), row)
    with pytest.raises(UserError, match="has no chat template"):
        regenerated(chat("none"), turns("one"), [])


@pytest.mark.parametrize(
    ("template", "separator", "joined"), [("qwen3", " ", "a b"), ("qwen3", "\n", "a\nb"), ("parts", "\n", "ab")]
)
def test_text_parts_are_joined_by_the_server_unless_the_template_loops_over_them(tmp_path, template, separator, joined):
    chat = ChatFormat(replace(read_target(str(save_text_target(tmp_path, template))), part_separator=separator))
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert samples(chat, turns(parts, parts)) == samples(chat, turns(joined, "ab"))
    assert replies(chat, turns("q", parts, "r", "s"))[1] == replies(chat, turns("q", joined, "r", "s"))[1]
    record, prompts = regenerated(chat, turns(parts), ["c<stop>"])
    assert replies(chat, record) == [(prompts[0], "c<stop>")] == [(replies(chat, turns(joined, "c"))[0][0], "c<stop>")]


@pytest.mark.parametrize("template", ["faithful", "llama3", "gemma"])
def test_a_prompt_that_has_been_through_the_template_is_taken_as_it_is(chat, template):
    chat = chat(template)
    prompt = chat.tokenizer.apply_chat_template(turns("one"), add_generation_prompt=True, tokenize=False)
    (expected,) = replies(chat, turns("one", "two"))
    request = {"text": prompt, "sampling_params": {"temperature": 0}}
    for record in (
        {"obj": request, "out": {"text": "two", "meta_info": {"finish_reason": {"type": "stop", "matched": 2}}}},
        {"request": {"prompt": prompt}, "response": {"choices": [{"text": "two", "finish_reason": "stop"}]}},
        {"prompt": prompt, "completion": "two"},
    ):
        assert replies(chat, record) == [expected]
        answered, prompts = regenerated(chat, record, [expected[1]])
        assert (prompts, replies(chat, answered)) == ([expected[0]], [expected])
    for ending in ({"type": "length"}, {"type": "stop", "matched": ", three"}):
        assert texts(chat, {"obj": request, "out": {"text": "two", "meta_info": {"finish_reason": ending}}}) == ["two"]
    quoted = replies(chat, turns(f"What is {prompt}", "two"))[0][0]
    assert chat.tokenizer.decode(quoted).count("<open>user") == 2


def test_tools_and_calls_tokenise_alike_as_text_and_as_objects(chat):
    tools = [{"type": "function", "function": {"name": "add"}}]

    def row(tools, arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]}
        return {
            "tools": tools,
            "messages": [*turns("sum"), call, {"role": "tool", "content": "3"}, turns("", "three")[1]],
        }

    qwen3 = chat("qwen3", enable_thinking=False)
    expected = samples(qwen3, row(tools, {"x": [1, 2]}))
    assert samples(qwen3, row(json.dumps(tools), '{"x": [1, 2]}')) == expected
    assert '{"id": 7, "owner": null}' in texts(qwen3, row(tools, {"id": 7, "owner": None}))[0]
    assert samples(qwen3, row(None, {"x": [1, 2]})) != expected
    assert texts(qwen3, row(None, {"x": "1"})) == [
        '<call>{"name": "add", "arguments": {"x": "1"}}</call><stop>',
        "three<stop>",
    ]
    with pytest.raises(SkipRecord, match="Only user and model turns"):
        samples(chat("gemma"), [{"role": "system", "content": "Rules."}, *turns("one", "two")])


def test_stored_token_ids_are_used_with_their_own_tokenizer_only(chat):
    llama3 = chat("llama3")
    spelled_out = [llama3.tokenizer.encode(character)[0] for character in "b a"]
    messages = [*turns("one"), {"role": "assistant", "content": "b a", "token_ids": spelled_out, "truncated": True}]
    (own,) = samples(llama3, {"messages": messages, "tokenizer": llama3.vocabulary_fingerprint})
    (other,) = samples(llama3, {"messages": messages, "tokenizer": "another"})
    assert (own.input_ids[-3:], sum(own.supervised), sum(other.supervised)) == (spelled_out, 3, 2)
    assert texts(llama3, messages) == ["b a"]  # an answer that was cut off has no terminator
    messages[1]["content"] = "edited"
    assert texts(llama3, {"messages": messages, "tokenizer": llama3.vocabulary_fingerprint}) == ["edited"]
    with pytest.raises(UserError, match="answers were regenerated with"):
        samples(
            chat("llama3", enable_thinking=False), {"messages": messages, "tokenizer": llama3.vocabulary_fingerprint}
        )


def test_no_part_of_a_row_is_dropped_without_a_word(chat):
    gemma = chat("gemma")
    whole = turns("one", "two", "three", "four")
    assert samples(gemma, {"instruction": "three", "output": "four", "history": [["one", "two"]]}) == samples(
        gemma, whole
    )
    split = Record("here", {"messages": whole[:3], "response": "four"})
    assert gemma.samples(recognise(split, Columns(response="response"))) == samples(gemma, whole)
    with pytest.raises(UserError, match=r"set data\.columns\.response=response"):
        recognise(split, Columns())
    with pytest.raises(SkipRecord, match="nothing in the column 'repsonse'"):
        recognise(split, Columns(response="repsonse"))
    with pytest.raises(SkipRecord, match="empty reply before its last turn"):
        samples(gemma, turns("one", "two", "three", "", "five", "six"))


TOOLS = [{"type": "function", "function": {"name": "add"}}]
CALL = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"x": 1}}]}
CALL_TEXT = '{"name": "add", "arguments": {"x": 1}}'
RESULT = {"role": "tool", "content": "3"}


def with_call(**fields):
    return {"tools": TOOLS, "messages": [*turns("sum"), {**CALL, **fields}, RESULT, turns("", "three")[1]]}


def test_a_reply_ends_at_the_one_stop_token_that_the_model_would_write(chat):
    assert texts(chat("headers"), turns("a", "b", "c", "d")) == ["b<turn>", "d<turn>"]
    assert texts(chat("headers"), with_call()) == [f"<call>{CALL_TEXT}<stop>", "three<turn>"]
    assert len(samples(chat("headers"), with_call())) == 1
    assert texts(chat("two_ends"), turns("a", "b", "c", "d<turn>")) == ["b<turn>", "d<turn>"]
    with pytest.raises(SkipRecord, match="stop token in the middle"):
        samples(chat("two_ends"), turns("a", "b<stop>c"))


@pytest.mark.parametrize(
    "reply",
    [
        {"reasoning_content": "hmm"},
        {"thinking": "hmm"},
        {"content": "<think>\nhmm\n</think>\n\ntwo"},
        {"content": [{"type": "thinking", "thinking": "hmm"}, {"type": "text", "text": "two"}]},
    ],
)
@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        ("channels", {}, "<ch>notes:hmm<done><open>me<ch>final:two<stop>"),
        ("only_with_calls", {"thinking": True}, "<a|>idea\nhmm\n<|a>two<stop>"),
        ("only_with_calls", {}, "two<stop>"),
        ("emptied", {}, "hmm</muse>two<stop>"),
        ("empty_pair", {}, "<think>hmm</think>two<stop>"),
        ("parts", {}, "[MULL]hmm[/MULL]two<stop>"),
    ],
)
def test_reasoning_is_trained_in_the_templates_own_form_wherever_the_prompt_allows_it(
    chat, template, options, expected, reply
):
    messages = [*turns("one"), {"role": "assistant", "content": "two", **reply}]
    assert texts(chat(template, **options), messages) == [expected]
    assert samples(chat(template, **options), messages)[0].lost_reasoning == ("hmm" not in expected)


def test_reasoning_that_the_prompt_opens_is_closed_even_if_there_is_none_but_not_if_it_was_cut_off(chat):
    assert texts(chat("r1"), turns("one", "two")) == ["\n</think>\n\ntwo<stop>"]
    assert texts(chat("emptied"), turns("one", "two")) == ["</muse>two<stop>"]
    cut = {"role": "assistant", "reasoning_content": "hm", "truncated": True}
    assert (
        texts(chat("qwen3"), [*turns("one"), cut]) == texts(chat("qwen3"), turns("one", "<think>hm")) == ["<think>\nhm"]
    )


@pytest.mark.parametrize(
    ("template", "record", "reason"),
    [
        ("two_ends", with_call(), "tool call that the chat template leaves out"),
        ("channels", with_call(tool_calls=CALL["tool_calls"] * 2), "tool call that the chat template leaves out"),
        ("channels", with_call(content="Wait."), "text before a tool call"),
        ("only_with_calls", with_call(content="Wait."), "text before a tool call"),
        ("faithful", with_call(truncated=True), "cut off in a tool call"),
        ("faithful", with_call(tool_calls=[{"name": "add", "arguments": '{"x'}]), "not a JSON object"),
        ("r1", [*turns("a"), {"role": "assistant", "content": "b</think>c", "reasoning": "d"}], "changes or leaves"),
    ],
)
def test_what_a_template_cannot_express_is_skipped(chat, template, record, reason):
    with pytest.raises(SkipRecord, match=reason):
        samples(chat(template), record)


def test_a_reply_of_weight_zero_is_context_and_so_are_all_but_the_last_on_request(chat):
    gemma = chat("gemma")
    messages = turns("one", "two", "three", "four")
    last_only = gemma.samples(recognise(Record("here", messages), Columns()), last_turn_only=True)
    everything = replies(gemma, messages)
    messages[1]["weight"] = 0
    assert replies(gemma, messages) == everything[1:]
    assert samples(gemma, messages) == last_only


EXCHANGE = st.sampled_from(["text", "reasoning", "call", "context"])


def long_chat(exchanges):
    messages = []
    for number, (kind, text) in enumerate(exchanges):
        messages += turns(f"q{number}")
        if kind == "call":
            messages += [CALL, RESULT]
        extra = {"reasoning": {"reasoning": f"r{number}"}, "context": {"weight": 0}}.get(kind, {})
        messages.append({"role": "assistant", "content": text, **extra})
    return recognise(Record("here", messages + turns("last", "end")), Columns())


@pytest.mark.parametrize("template", ["faithful", "headers", "qwen3", "channels", "only_with_calls", "numbered"])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(exchanges=st.lists(st.tuples(EXCHANGE, CONTENT), min_size=5, max_size=8))
def test_a_long_chat_gets_the_samples_that_rendering_every_prompt_gives(chat, template, exchanges):
    if template == "numbered":
        exchanges = [("text", text) for _, text in exchanges]
    conversation = chat(template).turns(long_chat(exchanges))
    assert conversation.samples() == conversation.turn_by_turn()
    if template in ("faithful", "headers"):
        assert conversation.in_one_pass() is not None


def test_the_work_grows_with_the_turns_and_not_with_their_square(chat, monkeypatch):
    encode = Template.encode
    lengths = []
    monkeypatch.setattr(Template, "encode", lambda *a, **k: lengths.append(len(a[1])) or encode(*a, **k))
    work = []
    for count in (20, 200):
        lengths.clear()
        chat("faithful").samples(long_chat([("call", "Some words.")] * count))
        work.append(sum(lengths))
    assert work[1] < 11 * work[0]


def regenerated(chat, record, outputs):
    """Return the record that these outputs make, and the prompts that they were asked for with."""
    example = without_replies(recognise(Record("here", record), Columns(), need_response=False))
    dialogue = Dialogue(Question("key", example, None), chat, seed=0, longest=1000)
    prompts = []
    for output in outputs:
        prompts.append(dialogue.request().input_ids)
        dialogue.take(Generation(chat.tokenizer.encode(output), finished=True))
    assert dialogue.is_over
    return json.loads(json.dumps(dialogue.record)), prompts


@pytest.mark.parametrize(
    ("template", "output"),
    [
        ("qwen3", "<think>\nhmm\n</think>\n\ntwo<stop>"),
        ("emptied", "hmm</muse>two<stop>"),
        ("channels", "<ch>notes:hmm<done><open>me<ch>final:two<stop>"),
    ],
)
def test_regenerating_builds_the_history_that_a_server_would(chat, template, output):
    chat = chat(template)
    record, prompts = regenerated(chat, {"turns": ["one", "three"]}, [output, output])
    first = record["messages"][1]
    assert (first["content"], first["reasoning_content"], record["truncated"]) == ("two", "hmm", False)
    served = chat.tokenizer.apply_chat_template(turns("one", "two", "three"), add_generation_prompt=True)
    assert prompts[1] == served["input_ids"]
    assert replies(chat, record) == [(prompt, output) for prompt in prompts]

    first["reasoning_content"] = "edited"
    assert texts(chat, record)[0] == output.replace("hmm", "edited")


def test_a_regenerated_call_is_trained_on_and_ends_its_conversation(chat):
    output = f"<ch>notes:hmm<done><open>me to={CALL_TEXT}<turn>"
    record, prompts = regenerated(chat("channels"), {"turns": ["one", "three"], "tools": TOOLS}, [output])
    assert record["truncated"]
    assert replies(chat("channels"), record) == [(prompts[0], output)]

import json
from functools import cache
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.examples import recognise
from pipeline.data.reading.formats import Record
from pipeline.data.reading.messages import SkipRecord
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


def test_a_target_without_a_template_works_on_plain_text(chat):
    ((prompt, reply),) = replies(chat("none"), {"question": "one", "answer": "two"})
    assert (chat("none").tokenizer.decode(prompt), reply) == ("one\n", "two<stop>")
    assert texts(chat("none"), {"text": "all of it"}) == ["all of it"]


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
    assert samples(qwen3, row(tools, {"x": [1, 2], "from_another_row": None})) == expected
    assert samples(qwen3, row(None, {"x": [1, 2]})) != expected
    assert texts(qwen3, row(None, {"x": "1"})) == [
        '<call>{"name": "add", "arguments": {"x": "1"}}</call><stop>',
        "three<stop>",
    ]
    with pytest.raises(SkipRecord, match="Only user and model turns"):
        samples(chat("gemma"), row(tools, {}))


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

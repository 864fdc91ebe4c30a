"""A grammar starts after the target's reasoning, as it does in a server."""

from functools import cache

import pytest
import torch

from actors.engines.protocol import Draft, EngineSetup
from actors.runtime.hardware import Hardware
from actors.target_worker import TargetWorker
from pipeline.data.chat.answering import Question
from pipeline.data.chat.template import ChatFormat
from pipeline.data.chat.thinking import ThinkingFinder
from pipeline.data.reading.examples import Conversation
from pipeline.decoding.grammar import GrammarCompiler
from pipeline.decoding.requests import DecodeOptions, Grammar, Request
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import tiny
from tests.characters import save_character_target
from tests.templates import save_text_target
from tests.thinker import QUESTION, assert_thought_and_answered, make_it_think

CHAT = Conversation([*QUESTION["messages"], {"role": "assistant", "content": None}])
SEVEN = [Grammar("regex", "7"), Grammar("ebnf", 'root ::= "7"'), Grammar("json_schema", '{"const": 7}')]


@pytest.fixture(scope="module")
def target_with(tmp_path_factory):
    return cache(lambda template: read_target(str(save_text_target(tmp_path_factory.mktemp("target"), template))))


def allows(target, prompt, grammar, reply):
    request = ThinkingFinder(target).marked(Request(prompt, grammar=grammar))
    matcher = GrammarCompiler(target).matcher(request.grammar, request.thinking)
    for token in target.tokenizer().encode(reply + "<stop>"):
        if not matcher.mask(torch.zeros(target.vocab_size))[token].isfinite():
            return False
        assert matcher.advance(token)
    return True


@pytest.mark.parametrize(
    ("template", "options", "allowed", "masked"),
    [
        (
            "qwen3",
            {},
            ["<think>\n<é> </thin\n</think>7", "7"],
            ["<think>a</think>8", "<think></think>77", "a</think>7"],
        ),
        ("qwen3", {"enable_thinking": False}, ["7"], ["<think>a</think>7", "a</think>7"]),
        ("r1", {}, ["8\n</think>7", "</think>7"], ["a</think>8", "a</think></think>7"]),
        ("channels", {}, ["<ch>notes:a<done><open>me<ch>final:7"], ["<ch>notes:a<done>7"]),
        ("only_with_calls", {"thinking": True}, ["<a|>idea\na\n<|a>7", "7"], ["<a|>idea\na\n<|a>8"]),
        ("only_with_calls", {}, ["7"], ["<a|>idea\na\n<|a>7"]),
        ("llama3", {}, ["7"], ["<think>a</think>7"]),
    ],
)
def test_the_reasoning_is_free_where_the_prompt_leaves_room_for_it(template, options, allowed, masked, target_with):
    target = target_with(template)
    prompt = ChatFormat(target, options).prompt(CHAT)
    assert [reply for reply in allowed + masked if allows(target, prompt, SEVEN[0], reply)] == allowed


@pytest.mark.parametrize("grammar", SEVEN)
def test_every_kind_of_grammar_waits_but_not_after_plain_text(grammar, target_with):
    target = target_with("qwen3")
    prompt = ChatFormat(target).prompt(CHAT)
    assert allows(target, prompt, grammar, "<think>a</think>7")
    assert not allows(target, prompt, grammar, "<think>a</think>8")
    assert not allows(target, target.tokenizer().encode("Three and four make"), grammar, "<think>a</think>7")


def test_answers_and_measurements_think_first(tmp_path):
    folder = str(save_character_target(tmp_path / "target"))
    reasoning = make_it_think(TargetModel(read_target(folder), tiny.CPU, torch.float32))
    target = read_target(folder)
    chat = ChatFormat(target)
    worker = TargetWorker(Hardware("cpu", "float32", 1), EngineSetup(target, "transformers"))
    grammar = Grammar("regex", QUESTION["regex"])

    (record,) = worker.answer([Question("key", CHAT, grammar)], DecodeOptions(40), 0, 100).values()
    reply = record["messages"][-1]
    assert_thought_and_answered(reply["reasoning_content"] + reasoning[-1] + reply["content"], reasoning)
    for mask_drafter in (False, True):
        options = DecodeOptions(40, mask_drafter=mask_drafter)
        draft = Draft(str(tiny.GOLDEN / "drafts" / "dflash"))
        (generation,), _ = worker.generate([Request(chat.prompt(CHAT), grammar=grammar)], options, draft)
        assert generation.output_ids == reply["token_ids"]

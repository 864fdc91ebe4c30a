"""Token masks from a JSON schema, a regular expression or an EBNF grammar, by xgrammar."""

import json
import re
from typing import Any

import torch
from torch import Tensor

from pipeline.decoding.requests import Grammar, Thinking
from pipeline.errors import UserError, first_line
from pipeline.target.spec import TargetSpec


def structural_tag(grammar: Grammar, thinking: Thinking, any_whitespace: bool = True) -> str:
    """Return a grammar that starts after the thinking, in the form that xgrammar, SGLang and vLLM all take.

    The target may also skip thinking that the prompt has not opened, and then the grammar holds from its first token.
    """
    import xgrammar

    def after(text: str, rest: dict[str, Any]) -> dict[str, Any]:
        return {"type": "sequence", "elements": [{"type": "const_string", "value": text}, rest]} if text else rest

    answer = {"type": "grammar", "grammar": grammar.text}
    if grammar.kind == "regex":
        answer = {"type": "regex", "pattern": grammar.text}
    elif grammar.kind == "json_schema":
        answer["grammar"] = str(xgrammar.Grammar.from_json_schema(grammar.text, any_whitespace=any_whitespace))
    whole = {"type": "dispatch", "rules": [[thinking.closing_tag, after(thinking.lead_in, answer)]], "loop": False}
    if thinking.opener:
        whole = {"type": "or", "elements": [after(thinking.opener, whole), answer]}
    return json.dumps({"type": "structural_tag", "format": whole})


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, compiled: Any, vocab_size: int) -> None:
        import xgrammar

        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._bits = xgrammar.allocate_token_bitmask(1, vocab_size)

    def mask(self, logits: Tensor) -> Tensor:
        """Return [V] with the tokens that cannot come next at minus infinity."""
        self._matcher.fill_next_token_bitmask(self._bits)
        bits = self._bits.to(logits.device)[0, :, None] >> torch.arange(32, device=logits.device)
        return logits.masked_fill((bits & 1).flatten()[: len(logits)] == 0, -torch.inf)

    def advance(self, token: int) -> bool:
        return bool(self._matcher.accept_token(token))

    def rewind(self, tokens: int) -> None:
        self._matcher.rollback(tokens)

    @property
    def ended(self) -> bool:
        return bool(self._matcher.is_terminated())


class GrammarCompiler:
    def __init__(self, target: TargetSpec) -> None:
        import xgrammar

        self._vocab_size = target.vocab_size
        tokens = xgrammar.TokenizerInfo.from_huggingface(
            target.tokenizer(), vocab_size=target.vocab_size, stop_token_ids=list(target.stop_ids)
        )
        self._compiler = xgrammar.GrammarCompiler(tokens)

    def matcher(self, grammar: Grammar, thinking: Thinking | None = None) -> Matcher:
        compilers = {
            "json_schema": self._compiler.compile_json_schema,
            "regex": self._compiler.compile_regex,
            "ebnf": self._compiler.compile_grammar,
        }
        try:
            if thinking is not None:
                return Matcher(
                    self._compiler.compile_structural_tag(structural_tag(grammar, thinking)), self._vocab_size
                )
            return Matcher(compilers[grammar.kind](grammar.text), self._vocab_size)
        except (RuntimeError, ValueError) as error:
            reason = re.sub(r"^\[[\d:]+\] \S+ ", "", first_line(error))
            raise UserError(f"The {grammar.kind} {grammar.text[:60]!r} is not valid ({reason}). Correct it.") from error

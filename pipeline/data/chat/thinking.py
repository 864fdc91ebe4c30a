"""Have a request's grammar wait for the end of the target's reasoning, as it does in a server."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline.data.chat.conventions import Conventions
from pipeline.data.chat.reasoning import State, loosely
from pipeline.data.chat.template import ChatFormat
from pipeline.decoding.requests import Request, Thinking
from pipeline.target.spec import TargetSpec

# Some templates show their tags only with thinking on, and any one record may have switched it on.
SWITCHED_ON = {"enable_thinking": True, "thinking": True}


class ThinkingFinder:
    def __init__(self, target: TargetSpec, template_options: dict[str, Any] | None = None) -> None:
        self._target = target
        self._options = template_options or {}

    def marked(self, request: Request) -> Request:
        """Return the request with the reasoning that its prompt opens, or leaves to the target."""
        if request.grammar is None or (reasoning := self._conventions.reasoning) is None:
            return request
        prompt = str(self._chat.tokenizer.decode(request.input_ids))
        state = reasoning.state_after(prompt)
        is_chat = re.search(loosely(self._conventions.prompt_tail), prompt)
        if state is State.CLOSED or (state is State.FREE and not is_chat):
            return request
        opener = reasoning.opener.rstrip() if state is State.FREE else ""
        lead_in = reasoning.closer.strip().removeprefix(reasoning.closing_tag)
        return replace(request, thinking=Thinking(opener, reasoning.closing_tag, lead_in))

    @cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._target, self._options | SWITCHED_ON)

    @property
    def _conventions(self) -> Conventions:
        return self._chat.conventions

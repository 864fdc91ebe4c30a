"""A reply as a message, and as the text that the model writes after its prompt: from each to the other."""

import re
from dataclasses import dataclass, replace

from pipeline.data.chat.conventions import PASSED, QUESTION, SAID, THOUGHT, after_question, find_conventions
from pipeline.data.chat.reasoning import USUAL, State, loosely
from pipeline.data.chat.rendering import Template
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.messages import Message
from pipeline.data.reading.tools import Tools


@dataclass(frozen=True)
class Context:
    """What a reply follows."""

    history: list[Message]
    tools: Tools
    prompt: str


@dataclass(frozen=True)
class Written:
    text: str  # it may go on after its stop token
    lost_reasoning: bool  # the message has reasoning, and the prompt leaves no place for it


class Replies:
    def __init__(self, template: Template, stop_ids: tuple[int, ...]) -> None:
        self.conventions = find_conventions(template, stop_ids)
        self._reasoning = self.conventions.reasoning
        reasoning_key = self._reasoning.key if self._reasoning else None
        self.template = replace(template, takes_parts=self.conventions.takes_parts, reasoning_key=reasoning_key)

    def context(self, history: list[Message], tools: Tools) -> Context:
        if len(history) == 1 and self.conventions.is_templated(history[0]["content"]):
            return Context(history, tools, history[0]["content"])
        return Context(history, tools, self.template.render(history, tools, for_reply=True))

    def write(self, message: Message, context: Context) -> Written:
        """Return the whole reply, or raise SkipRecord if the template cannot express it."""
        state = self._state(context.prompt)
        if state is State.FREE and context.history[-1]["role"] == "tool":  # the turn goes on as its prompt began it
            is_off = self._state(self.conventions.prompt_tail) is State.CLOSED
            state = State.CLOSED if is_off else state
        message = {key: value for key, value in message.items() if key != "parts"}  # the model wrote one text
        message = self._with_reasoning_apart(message, context)
        bare = {key: value for key, value in message.items() if key != "reasoning_content"}
        given = message.get("reasoning_content", "")
        reasoning = given if given.strip() and state is not State.CLOSED else ""
        if not (reasoning or bare["content"] or "tool_calls" in bare):
            raise SkipRecord("has a reply that is all reasoning, which the prompt leaves no place for")

        text = self._with_reasoning(bare, reasoning, context) if reasoning else self._without_reasoning(bare, context)
        self._check_whole(text, bare, context)
        if message.get("truncated"):
            text = _up_to_its_last_words(text.removesuffix(self.conventions.ending), bare, reasoning)
        elif "tool_calls" in message:
            text += self.conventions.added_after_calls
        else:
            text += self.conventions.added_after_text
        return Written(text, lost_reasoning=bool(given.strip()) and not reasoning)

    def read(self, text: str, prompt: str, is_cut: bool) -> Message:
        """Return the message that a server makes of generated text. A tool call stays in its content."""
        conventions = self.conventions
        state = self._state(prompt)
        parts = None
        if self._reasoning is not None and state is not State.CLOSED:
            parts = self._reasoning.split(text, state is State.OPEN, is_cut)
        reasoning, content = parts or ("", text)

        lead_in = conventions.head.removeprefix(conventions.prompt_tail)
        if parts is None and lead_in.strip() and lead_in != conventions.head:
            content = re.sub(rf"\A\s*{loosely(lead_in)}", "", content)
        lead_out = conventions.ending.partition(conventions.stop)[0] if conventions.stop else ""
        if lead_out.strip():
            content = re.sub(rf"{loosely(lead_out)}\s*\Z", "", content)
        message = {"role": "assistant", "content": content}
        return {**message, "reasoning_content": reasoning} if reasoning else message

    def _state(self, prompt: str) -> State:
        return self._reasoning.state_after(prompt) if self._reasoning else State.CLOSED

    def _with_reasoning_apart(self, message: Message, context: Context) -> Message:
        """Move reasoning that stands in the content to its own key."""
        own = self._reasoning
        if own is None:
            return message
        content = message["content"]
        if "reasoning_content" in message:
            parts = own.split(content, is_open=False, is_cut=False)
            is_repeated = parts is not None and parts[0] == message["reasoning_content"].strip()
            return {**message, "content": parts[1]} if parts and is_repeated else message
        for tags in (own, USUAL):
            if content.lstrip().startswith(tags.opener.strip()) and tags.closing_tag not in content:
                message = {**message, "truncated": True}  # it ends inside its reasoning
        state = self._state(context.prompt)
        adds_tags = own.closing_tag in self.conventions.head
        if state is State.FREE and own.key is None and own.closing_tag in content and not adds_tags:
            as_it_is = self._as_written(message, context)
            if as_it_is is not None and content.strip() in as_it_is:
                return message
        is_open = state is State.OPEN
        is_cut = bool(message.get("truncated"))
        for tags in (USUAL, own) if content.lstrip().startswith(USUAL.opener) else (own,):
            parts = tags.split(content, is_open, is_cut)
            if parts is not None:
                return {**message, "reasoning_content": parts[0], "content": parts[1]}
        return message

    def _with_reasoning(self, bare: Message, reasoning: str, context: Context) -> str:
        assert self._reasoning is not None
        words = reasoning.rstrip()
        marked = words + THOUGHT + reasoning[len(words) :]
        text = self._as_written({**bare, "reasoning_content": marked}, context)
        if text is not None and THOUGHT in text and _holds(text, words):
            return text.replace(THOUGHT, "")
        return self._composed(bare, reasoning, context)

    def _without_reasoning(self, bare: Message, context: Context) -> str:
        text = self._as_written(bare, context)
        is_open = self._reasoning is not None and self._state(context.prompt) is State.OPEN
        if is_open and self._reasoning and self._reasoning.closing_tag not in (text or ""):
            return self._composed(bare, "", context)
        return self._body(bare, context.tools) if text is None else text

    def _composed(self, bare: Message, reasoning: str, context: Context) -> str:
        """Write the reasoning ourselves, since the template drops it from a finished reply."""
        assert self._reasoning is not None
        block = self._reasoning.block(reasoning, context.prompt)
        body = self._body(bare, context.tools)
        return block + (body.lstrip() if block[-1].isspace() else body)

    def _as_written(self, message: Message, context: Context) -> str | None:
        """Return what the template writes after the prompt, or None if it writes the reply some other way."""
        whole = self.template.render([*context.history, message], context.tools)
        if whole.startswith(context.prompt):
            return whole[len(context.prompt) :]
        # Some templates write the history differently once a reply follows it.
        alone = self._alone(message, context.tools)
        tail = self.conventions.prompt_tail
        if tail and alone.startswith(tail) and self._state(tail) is self._state(context.prompt):
            return alone[len(tail) :]
        return None

    def _alone(self, message: Message, tools: Tools) -> str:
        return after_question(self.template.render([QUESTION, message], tools))

    def _body(self, bare: Message, tools: Tools) -> str:
        """Return the answer, the calls and the ending."""
        alone = self._alone(bare, tools)
        head = self.conventions.head
        for start in (head, head.rstrip()):
            if head and alone.startswith(start):
                return alone[len(start) :]
        raise SkipRecord("has a reply that the chat template does not write after its own prompt")

    def _check_whole(self, text: str, bare: Message, context: Context) -> None:
        calls = bare.get("tool_calls", [])
        if calls:
            marks = [f"{PASSED}{number}x" for number in range(len(calls))]
            marked_calls = [
                {**call, "function": {**call["function"], "arguments": {"text": mark}}}
                for call, mark in zip(calls, marks, strict=True)
            ]
            content = SAID if bare["content"].strip() else bare["content"]
            marked = {**bare, "content": content, "tool_calls": marked_calls}
            written = self.template.render([*context.history, marked], context.tools)
            if not all(mark in written for mark in marks):
                raise SkipRecord("has a tool call that the chat template leaves out")
            if content == SAID and SAID not in written.partition(marks[0])[0]:
                raise SkipRecord("has text before a tool call, which the chat template leaves out or moves")
        for call in calls:
            arguments = call["function"]["arguments"]
            if isinstance(arguments, str) and not _holds(text, arguments):
                raise SkipRecord("has a tool call whose arguments are not a JSON object")
        if not _holds(text, bare["content"]):
            raise SkipRecord("has a reply that the chat template changes or leaves out")


def _holds(text: str, part: str) -> bool:
    """Tell whether the text contains the part. White space does not count, since templates trim it."""
    return part in text or "".join(part.split()) in "".join(text.split())


def _up_to_its_last_words(text: str, bare: Message, reasoning: str) -> str:
    """Leave out what a template closes a reply with, for one that the length limit cut off."""
    if "tool_calls" in bare:
        raise SkipRecord("has a reply that was cut off in a tool call")
    words = bare["content"] or reasoning
    for last in (words, words.strip()):
        if last in text:
            return text[: text.rindex(last) + len(last)]
    return text

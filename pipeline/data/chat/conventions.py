"""Find out what a chat template does, by rendering short conversations whose texts are marks."""

import re
from dataclasses import dataclass

from pipeline.data.chat.reasoning import TAG, Reasoning
from pipeline.data.chat.rendering import Template, as_parts
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.messages import Message

ASKED = "zq0asked"
SAID = "zq1said"
THOUGHT = "zq2thought"
CALLED = "zq3called"
PASSED = "zq4passed"
NEXT = "zq5next"

QUESTION = {"role": "user", "content": ASKED}
ANSWER = {"role": "assistant", "content": SAID}
CALL_ID = "a1b2c3d4e"  # some templates insist on nine letters and digits
CALLS = [{"id": CALL_ID, "type": "function", "function": {"name": CALLED, "arguments": {"text": PASSED}}}]
CALL = {"role": "assistant", "content": "", "tool_calls": CALLS}
PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": CALLED, "description": "A tool.", "parameters": PARAMETERS}}]
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
NAMED_FOR_REASONING = r"(?i)[<\[◁](?:\w+:)?(?:think|thought|reason)\w*[>\]▷]"
MARK_LENGTH = 5  # characters at either end of an opening that do not change with the system text


@dataclass(frozen=True)
class Conventions:
    """What a template writes around messages. Except for `opening`, each text is what follows the user's words."""

    opening: str = ""  # but for this one, which is all that comes before them
    takes_parts: bool = False  # the template loops over a message's text parts
    prompt_tail: str = ""  # to the end of the prompt
    head: str = ""  # to the start of an answer that has no reasoning
    ending: str = ""  # from the end of an answer on
    stop: str | None = None  # the stop token that ends an answer
    # For a template that writes no stop token: what the model writes next.
    added_after_text: str = ""
    added_after_calls: str = ""
    call_opener: str | None = None  # None if the template leaves calls out
    reasoning: Reasoning | None = None

    @property
    def header(self) -> str:
        """What stands between a user's words and a reply, in a prompt and in its history alike."""
        return self.prompt_tail.partition(self.reasoning.opener.strip())[0] if self.reasoning else self.prompt_tail

    def is_templated(self, text: str) -> bool:
        """Tell a text that is a whole prompt already: it has a user's turn, and ends with the assistant's header."""
        before, found, after = text.rpartition(self.header.strip() or ASKED)
        opening = self.opening.strip()
        begins_so = re.match(TAG, text.lstrip()) or text.startswith(opening[:MARK_LENGTH])
        ends_so = text.endswith(self.prompt_tail) or re.fullmatch(rf"(?:{TAG}|\s)*", after)
        return bool(found and opening and begins_so and ends_so and opening[-MARK_LENGTH:] in before)

    def findings(self) -> list[str]:
        if self.stop is None:
            ending = (
                f"A reply ends with {self.ending.strip()!r}, which is no stop token, so a server would go on after it. "
                "Add it to eos_token_id in the target's generation_config.json."
            )
        elif self.added_after_text:
            ending = f"A reply ends with {self.stop}, which the template does not write, so it is added."
        else:
            ending = f"A reply ends with {self.stop}."
        if self.call_opener is None:
            calls = "Tool calls are not written, so records that hold one are skipped."
        else:
            calls = f"A tool call starts with {self.call_opener!r}."
        if self.reasoning is None:
            return [ending, calls, "There is no place for reasoning, so any in the data is left out."]
        state = self.reasoning.state_after(self.prompt_tail)
        return [
            ending,
            calls,
            f"Reasoning stands between {self.reasoning.opener!r} and {self.reasoning.closer!r}. {state.value}.",
        ]


def after_question(text: str) -> str:
    return text.rpartition(ASKED)[2]


def find_conventions(template: Template, stop_ids: tuple[int, ...]) -> Conventions:
    probe = _Probe(template)
    head, said, ending = probe.tail(ANSWER).partition(SAID)
    if not said:
        return Conventions()
    prompt_tail = probe.tail(for_reply=True)
    stops = [text for text in (template.tokenizer.decode([token]).strip() for token in stop_ids) if text]

    added_after_text = added_after_calls = ""
    if _first_stop(ending, stops) is None:
        fallback = "" if ending.strip() else template.tokenizer.eos_token or ""
        added_after_text = probe.next_stop(ANSWER, {"role": "user", "content": NEXT}, stops) or fallback
        result = {"role": "tool", "content": NEXT, "name": CALLED, "tool_call_id": CALL_ID}
        added_after_calls = probe.next_stop(CALL, result, stops) or added_after_text
    stop = _first_stop(ending + added_after_text, stops)
    return Conventions(
        opening=probe.whole(for_reply=True).partition(ASKED)[0],
        takes_parts=_takes_parts(probe),
        prompt_tail=prompt_tail,
        head=head,
        ending=ending,
        stop=stop[0] if stop else None,
        added_after_text=added_after_text,
        added_after_calls=added_after_calls,
        call_opener=_call_opener(probe.tail(CALL), head, prompt_tail),
        reasoning=_written_reasoning(probe, prompt_tail, head) or _tagged_reasoning(probe, prompt_tail, head),
    )


@dataclass(frozen=True)
class _Probe:
    template: Template

    def tail(self, *messages: Message, for_reply: bool = False) -> str:
        return after_question(self.whole(*messages, for_reply=for_reply))

    def whole(self, *messages: Message, for_reply: bool = False) -> str:
        """Render the question and these messages. Return nothing if the template refuses them."""
        has_calls = any("tool_calls" in message for message in messages)
        for tools in [TOOLS] if has_calls else [None, TOOLS]:
            try:
                return self.template.render([QUESTION, *messages], tools, for_reply)
            except SkipRecord:
                continue
        return ""

    def next_stop(self, reply: Message, following: Message, stops: list[str]) -> str | None:
        """Return the header of the next message up to its stop token, if it holds one."""
        alone = self.tail(reply)
        both = self.tail(reply, following)
        if not alone or not both.startswith(alone):
            return None
        header = both[len(alone) :].partition(NEXT)[0]
        stop = _first_stop(header, stops)
        return header[: stop.end()] if stop else None


def _takes_parts(probe: _Probe) -> bool:
    """Tell whether the template loops over a message's text parts, as servers do, and writes each part's text."""
    written = probe.whole(ANSWER, {"role": "user", "content": as_parts([PASSED, NEXT])}, for_reply=True)
    has_loop = re.search(r"%-? *for [^%]*content", str(probe.template.tokenizer.chat_template))
    return bool(has_loop) and PASSED in written and not re.search(f"{PASSED}['\"]", written)


def _first_stop(text: str, stops: list[str]) -> re.Match[str] | None:
    return re.search("|".join(map(re.escape, stops)), text) if stops else None


def _call_opener(written: str, head: str, prompt_tail: str) -> str | None:
    if PASSED not in written:
        return None
    start = head.rstrip() if written.startswith(head.rstrip()) else prompt_tail
    opener = re.split(f"{CALLED}|{CALL_ID}|{PASSED}", written.removeprefix(start))[0].strip()
    tag = re.match(TAG, opener)
    return tag[0] if tag else opener


def _written_reasoning(probe: _Probe, prompt_tail: str, head: str) -> Reasoning | None:
    """Try each way of giving the template reasoning. Some write it only before a call."""
    parts = [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": SAID}]
    ways: list[Message] = [*({key: THOUGHT} for key in REASONING_KEYS), {"content": parts}]
    for bare in (ANSWER, {**CALL, "content": SAID}):
        body = probe.tail(bare).removeprefix(head.rstrip()).lstrip()
        for way in ways:
            before, found, after = probe.tail({**bare, **way}).partition(THOUGHT)
            is_dumped = before.endswith(("'", '"'))  # the template printed a list or an object as it is
            closer = after.removesuffix(body) if after.endswith(body) else after.partition(SAID)[0]
            if found and SAID in after and not is_dumped and closer.strip():
                key = next(iter(way))
                return Reasoning(_opener(before, prompt_tail), closer, key if key in REASONING_KEYS else None)
    return None


def _opener(before: str, prompt_tail: str) -> str:
    if before.startswith(prompt_tail) and before.removeprefix(prompt_tail).strip():
        return before.removeprefix(prompt_tail)
    marks = list(re.finditer(TAG, before)) or list(re.finditer(r"\S+", before))
    return before[marks[-1].start() :] if marks else before


def _tagged_reasoning(probe: _Probe, prompt_tail: str, head: str) -> Reasoning | None:
    """Find the tags of a template that never writes reasoning: at the end of its prompt, or else by their name."""
    source = str(probe.template.tokenizer.chat_template)
    named = re.findall(NAMED_FOR_REASONING, re.sub(r"(?<=[<\[◁])/", "", source))
    candidates = [tag for tag in dict.fromkeys(named) if _closing(tag) in head or _is_in_use(probe, tag)]
    if head.strip() != prompt_tail.strip():  # an answer does not simply follow the prompt
        last_tags = reversed(re.findall(TAG, prompt_tail)[-2:])
        candidates = [tag for tag in last_tags if _closing(tag) in source and _is_unanswered(tag, head)] + candidates
    if not candidates:
        return None
    tag = candidates[0]
    closing = _closing(tag)
    written = re.search(rf"{re.escape(tag)}\n?", prompt_tail if tag in prompt_tail else head)
    opener = written[0] if written else f"{tag}\n"
    in_head = re.search(rf"\n?{re.escape(closing)}.*", head, re.DOTALL)
    if in_head:
        return Reasoning(opener, in_head[0])
    return Reasoning(opener, f"\n{closing}\n\n" if opener.endswith("\n") else closing)


def _is_in_use(probe: _Probe, tag: str) -> bool:
    """Tell whether the prompt speaks of the tag, or the template strips it from the history."""
    inline = {**ANSWER, "content": f"{tag}{THOUGHT}{_closing(tag)}{SAID}"}
    history = probe.tail(inline, {"role": "user", "content": NEXT}, for_reply=True)
    return tag in probe.whole(for_reply=True) or (SAID in history and THOUGHT not in history)


def _closing(tag: str) -> str:
    return f"{tag[0]}/{tag[1:]}"


def _is_unanswered(tag: str, head: str) -> bool:
    """Tell a reasoning tag from one such as <assistant>, which is still open when the answer starts."""
    return head.count(tag) == head.count(_closing(tag))

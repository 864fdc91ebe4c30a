"""How a model sets its reasoning apart from its answer."""

import re
from dataclasses import dataclass
from enum import Enum

TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷"
LONGEST_EMPTY_BLOCK = 400  # characters from the opening tag to the end of a prompt that switches reasoning off


class State(Enum):
    """Where a prompt leaves the reasoning."""

    FREE = "The prompt leaves it to the model"
    OPEN = "The prompt opens it"
    CLOSED = "The prompt switches it off"


def _pieces(text: str) -> list[str]:
    return re.findall(rf"{TAG}|\w+|\S", text)


def loosely(text: str) -> str:
    """Return a pattern for the text with any white space between its tags and words."""
    return r"\s*".join(re.escape(piece) for piece in _pieces(text))


@dataclass(frozen=True)
class Reasoning:
    opener: str
    closer: str  # all that stands between the reasoning and the answer
    key: str | None = None  # the key of a message that the template reads it from

    @property
    def closing_tag(self) -> str:
        tag = re.match(TAG, self.closer.strip())
        return tag[0] if tag else self.closer.strip()

    @property
    def _end(self) -> str:
        return f"(?:{loosely(self.closer)}|{re.escape(self.closing_tag)})"

    def state_after(self, prompt: str) -> State:
        tail = prompt[-LONGEST_EMPTY_BLOCK:]
        if re.search(rf"{loosely(self.opener)}\s*\Z", tail):
            return State.OPEN
        if re.search(rf"(?s){loosely(self.opener)}.*{self._end}\s*\Z", tail):
            return State.CLOSED
        return State.FREE

    def block(self, reasoning: str, prompt: str) -> str:
        """Return what the model writes after the prompt, up to its answer."""
        opener = self.opener
        if self.state_after(prompt) is State.OPEN:
            has_white_space = prompt[-1].isspace()
            opener = "" if has_white_space else opener[len(opener.rstrip()) :]
        return opener + reasoning.strip() + self.closer

    def split(self, text: str, is_open: bool, is_cut: bool) -> tuple[str, str] | None:
        """Return the reasoning and the answer in a text that holds both, or None if it holds no reasoning."""
        opening = re.match(rf"\s*{loosely(self.opener)}", text)
        rest = text[opening.end() :] if opening else text
        end = re.search(self._end, rest)
        if end is None:
            return (rest.strip(), "") if is_cut and (opening or is_open) else None
        reasoning = rest[: end.start()]
        if not (opening or is_open) and re.search(loosely(self.opener), reasoning):
            return None  # an answer that speaks of the tags
        return reasoning.strip(), rest[end.end() :].lstrip()


# How published data sets hold reasoning, whatever the target's own tags are.
USUAL = Reasoning("<think>", "</think>")

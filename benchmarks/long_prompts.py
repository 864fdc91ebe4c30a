"""Write the prompts of "Long prompts" in docs/results.md: `python -m benchmarks.long_prompts FOLDER`.

They are the demo's word problems among made-up notes. The notes that are measured on share no sentence pattern with
those that are trained on. All of it is model-written.
"""

import json
import random
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jobs.config.schema import TargetSettings
from jobs.inputs.sources import CORPUS
from jobs.inputs.target import open_target

WORDS = {
    "team": "kitchen, garden, library, workshop, night, delivery, repair, finance, visitor, harbour, clinic, school",
    "thing": "boiler, ladder, printer, van, fence, freezer, pump, door, roof, lamp, radio, gate, trolley, window",
    "place": "north shed, main hall, cellar, yard, attic, front office, car park, greenhouse, stairwell, store room",
    "day": "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday",
    "state": "noisy, clean, damp, loose, rusty, new, crooked, dusty, warm, missing, cracked, freshly painted",
    "done": "checked, moved, cleaned, replaced, painted, measured, locked, mended, borrowed, labelled",
    "weather": "rain, wind, frost, fog, sunshine, snow, heat",
}
TRAINED_PATTERNS = (
    "On {day} the {team} team {done} the {thing} in the {place}.",
    "The {thing} near the {place} was {state}, so it was {done}.",
    "Because of the {weather}, nobody went to the {place} until {day}.",
    "A report from the {team} group says that the {thing} is still {state}.",
    "Please keep the {place} clear while the {thing} is being {done}.",
    "We agreed to look at the {thing} again next {day}.",
    "The {team} staff asked for a second {thing}.",
)
UNSEEN_PATTERNS = (
    "Someone from the {team} side found a {state} {thing} behind the {place}.",
    "If the {weather} lasts past {day}, the {thing} will have to be {done}.",
    "Last {day}'s meeting was held in the {place}, and ended early.",
    "No one remembers when the old {thing} was last {done}.",
    "The key to the {place} now hangs beside the {thing}.",
    "After the {weather}, the {team} crew left the {thing} looking {state}.",
)
# The tokens of notes before a training prompt, and how many prompts get that many. The others get none.
MIXTURE = {250: 70, 500: 60, 1000: 40, 2000: 20, 4000: 8, 7000: 8}
FAR_TRAINED = 24
LONG_NOTES = 7000
FAR_NOTES = 400


class Notes:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._random = random.Random(0)
        self._tokenizer = open_target(TargetSettings(), with_weights=False).tokenizer()

    def before(self, question: str, tokens: int) -> str:
        return f"Here are some notes.\n\n{self._text(tokens)}\n\nNow answer this question. {question}"

    def after_solution(self, question: str, solution: str) -> str:
        """The target copies the solution, from beyond the notes."""
        return f"Question: {question}\nAnswer: {solution}\n\n{self.before(question, FAR_NOTES)}"

    def _text(self, tokens: int) -> str:
        lines = []
        while tokens > 0:
            lines.append(" ".join(self._sentence() for _ in range(3)))
            tokens -= len(self._tokenizer.encode(lines[-1])) + 1
        return "\n".join(lines)

    def _sentence(self) -> str:
        words = {kind: self._random.choice(choices.split(", ")) for kind, choices in WORDS.items()}
        return self._random.choice(self._patterns).format(**words)


def records(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (CORPUS / name).read_text().splitlines()]


def main(folder: Path) -> None:
    notes, unseen_notes = Notes(TRAINED_PATTERNS), Notes(UNSEEN_PATTERNS)
    unseen = [record["prompt"] for record in records("held-out.jsonl")]
    solved = [[message["content"] for message in record["messages"]] for record in records("answers.jsonl")]
    reported = [solved.pop() for _ in unseen]
    far = [unseen_notes.after_solution(*pair) for pair in reported]
    mixed = [notes.after_solution(*solved.pop()) for _ in range(FAR_TRAINED)]
    mixed += [notes.before(solved.pop()[0], tokens) for tokens, count in MIXTURE.items() for _ in range(count)]
    mixed += [question for question, _ in solved]
    random.Random(0).shuffle(mixed)
    sets = {
        "mixed": mixed,
        "choosing-short": unseen,
        "choosing-after-notes": [unseen_notes.before(question, LONG_NOTES) for question in unseen],
        "choosing-far": far,
        "short": [question for question, _ in reported],
        "after-notes": [unseen_notes.before(question, LONG_NOTES) for question, _ in reported],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, prompts in sets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

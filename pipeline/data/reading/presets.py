"""Evaluation sets, asked as the DFlash and DSpark papers ask them, so that figures can be compared."""

from dataclasses import dataclass
from typing import Any

STEP_BY_STEP = "\nPlease reason step by step, and put your final answer within \\boxed{}."
PASS_THE_TESTS = "Write a solution to the following problem and make sure that it passes the tests:\n```python\n"


@dataclass(frozen=True)
class Preset:
    path: str  # id:config:split
    column: str = "prompt"
    before: str = ""
    after: str = ""
    input_label: str | None = None  # what leads in the column `input`, where there is one
    every_turn: bool = False

    def ask(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the record with the instruction in its prompt."""
        prompt = record.get(self.column)
        if not isinstance(prompt, str):
            return record
        record = dict(record)
        if self.input_label and record.get("input"):
            prompt += self.input_label + record.pop("input")
        return {**record, self.column: self.before + prompt + self.after}


PRESETS = {
    "gsm8k": Preset("openai/gsm8k:main:test", "question", after=STEP_BY_STEP),
    "math500": Preset("HuggingFaceH4/MATH-500::test", "problem", after=STEP_BY_STEP),
    "aime25": Preset("MathArena/aime_2025::train", "problem", after=STEP_BY_STEP),
    "humaneval": Preset("openai/openai_humaneval::test", before=PASS_THE_TESTS, after="\n```"),
    "mbpp": Preset("google-research-datasets/mbpp:sanitized:test"),
    "mt_bench": Preset("HuggingFaceH4/mt_bench_prompts::train", every_turn=True),
    "alpaca": Preset("tatsu-lab/alpaca::train", "instruction", input_label="\n\nInput:\n"),
}

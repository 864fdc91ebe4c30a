"""Have the arms take turns, on real servers or in our own decoder."""

from collections.abc import Callable
from dataclasses import dataclass, field

from actors.engines.trials import Trial, Visit
from jobs.evaluation.schedule import Slot, turns
from jobs.evaluation.speeds import Sample
from jobs.reporting.console import Bar, warn
from pipeline.decoding.requests import Request
from pipeline.serving.figures import Arm

Visitor = Callable[[Arm, list[Trial]], Visit | str]  # the text says why the arm cannot be timed


@dataclass
class Timed:
    """Every arm has samples of the same prompts, in the same rounds."""

    choosing: dict[Arm, list[Sample]] = field(default_factory=dict)
    reported: dict[Arm, list[Sample]] = field(default_factory=dict)
    cache_tokens: dict[Arm, int | None] = field(default_factory=dict)
    most_running: int | None = None
    failed: dict[Arm, str] = field(default_factory=dict)
    left_out: dict[int, str] = field(default_factory=dict)  # loads

    def add(self, arm: Arm, number: int, slots: list[Slot], visit: Visit) -> None:
        self.cache_tokens[arm] = visit.cache_tokens
        self.most_running = min(filter(None, (self.most_running, visit.most_running)), default=None)
        self.left_out = visit.left_out | self.left_out
        for slot in slots:
            for prompt, timing in zip(slot.prompts, visit.timings.get(slot.load, ()), strict=False):
                part = self.choosing if prompt in slot.choosing else self.reported
                part.setdefault(arm, []).append(Sample(slot.load, number, prompt, timing))

    def drop_unpaired(self) -> None:
        for part in (self.choosing, self.reported):
            for arm in list(part):
                part[arm] = [sample for sample in part[arm] if sample.load not in self.left_out]
                if arm in self.failed or not part[arm]:
                    del part[arm]


def time_arms(
    visitor: Visitor, arms: list[Arm], rounds: list[list[Slot]], requests: list[Request], answer_tokens: int
) -> Timed:
    """An arm that fails, or a load that one arm has no room for, is left out from there on."""
    timed = Timed()
    with Bar(len(arms) * len(rounds)) as bar:
        for done, (number, arm) in enumerate(turns(arms, len(rounds)), 1):
            slots = [slot for slot in rounds[number] if slot.load not in timed.left_out]
            if slots and arm not in timed.failed:
                visit = visitor(arm, [slot.trial(requests, answer_tokens) for slot in slots])
                if isinstance(visit, str):
                    timed.failed[arm] = f"The timing of {arm.title} failed. {visit}"
                    warn(timed.failed[arm])
                else:
                    timed.add(arm, number, slots, visit)
            bar.update(done, "turns timed")
    timed.drop_unpaired()
    return timed

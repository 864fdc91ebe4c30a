"""Choose the best arms on some prompts, and give their figures on the others."""

from dataclasses import dataclass
from functools import cached_property

from jobs.evaluation.speeds import at, loads_in, speedup, tokens_per_second, under_load
from jobs.evaluation.timing import Timed
from pipeline.serving.figures import Arm, Deploy, Speed, SpeedUnderLoad, Tried

PLAIN = Arm("plain")


@dataclass(frozen=True)
class Standings:
    timed: Timed
    commands: dict[Arm, str]  # none in our own decoder
    is_greedy: bool = False

    @cached_property
    def ours(self) -> list[Arm]:
        return [arm for arm in self.timed.reported if arm.kind == "drafter"]

    @cached_property
    def rivals(self) -> list[Arm]:
        return [arm for arm in self.timed.reported if arm.kind != "drafter"]

    @cached_property
    def speed(self) -> list[SpeedUnderLoad]:
        if PLAIN not in self.rivals or not self.ours:
            return []
        return [self._at(load) for load in loads_in(self.timed.reported[PLAIN])]

    @property
    def at_lowest_load(self) -> Speed:
        if self.speed:
            return Speed(self.speed[0].tokens_per_second, self.speed[0].plain_tokens_per_second, self.speed[0].speedup)
        samples = self.timed.reported[self._best(self.ours)] if self.ours else []
        return Speed(tokens_per_second(at(loads_in(samples)[0], samples)) if samples else None, None, None)

    @property
    def tried(self) -> list[Tried]:
        plain = self.timed.reported.get(PLAIN)
        return [
            Tried(
                arm,
                self.commands.get(arm),
                *speedup(samples, plain),
                [under_load(load, samples, plain) for load in loads_in(samples)],
                self.timed.cache_tokens[arm],
                self._changed_answers(arm) if self.is_greedy else None,
            )
            for arm, samples in self.timed.reported.items()
            if plain
        ]

    @property
    def cache_lost(self) -> float | None:
        if not self.speed:
            return None
        ours, plain = self.timed.cache_tokens[self._best(self.ours)], self.timed.cache_tokens[PLAIN]
        return 1 - ours / plain if ours and plain else None

    def winner(self, deploy: Deploy) -> Arm | None:
        """Return the arm whose command to run. It never goes against the verdict."""
        arms = {"yes": self.ours, "no": self.rivals, "unclear": self.rivals + self.ours}[deploy]
        return self._best(arms) if self.commands and self.speed else None

    def _changed_answers(self, arm: Arm) -> int:
        ours, plain = ([*self.timed.choosing.get(one, ()), *self.timed.reported[one]] for one in (arm, PLAIN))
        pairs = zip(ours, plain, strict=True)
        return sum(one.timing.answer.output_ids != other.timing.answer.output_ids for one, other in pairs)

    def _best(self, arms: list[Arm], load: int | None = None) -> Arm:
        """With too few prompts to set some aside, there is no verdict either, and the reported ones choose."""
        samples = self.timed.choosing or self.timed.reported
        return max(arms, key=lambda arm: tokens_per_second(at(load, samples[arm]) if load else samples[arm]))

    def _at(self, load: int) -> SpeedUnderLoad:
        samples = {arm: at(load, own) for arm, own in self.timed.reported.items()}
        chosen, best = self._best(self.ours), self._best(self.ours, load)
        ours, plain = (under_load(load, samples[arm], samples[PLAIN]) for arm in (chosen, PLAIN))
        gains = {arm: speedup(samples[chosen], samples[arm]) for arm in self.rivals}
        rival = min(gains, key=lambda arm: gains[arm][0])
        # To beat the fastest is to beat each, and one that was unlucky here may be the fastest.
        intervals = [interval for _, interval in gains.values() if interval]
        return SpeedUnderLoad(
            concurrency=load,
            tokens_per_second=ours.tokens_per_second,
            plain_tokens_per_second=plain.tokens_per_second,
            speedup=ours.speedup,
            speedup_interval=ours.speedup_interval,
            best_proposals=best.proposals,
            speedup_with_best=speedup(samples[best], samples[PLAIN])[0],
            first_token_seconds=ours.first_token_seconds,
            plain_first_token_seconds=plain.first_token_seconds,
            p95_seconds=ours.p95_seconds,
            plain_p95_seconds=plain.p95_seconds,
            rival=rival.title,
            gain=gains[rival][0],
            gain_interval=[min(ends) for ends in zip(*intervals, strict=True)] or None,
            prompts=len(samples[chosen]),
        )

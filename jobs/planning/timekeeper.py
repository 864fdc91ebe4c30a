"""Hold a build to `plan.hours`, though the answers turn out longer or the machine slower than its plan had it."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from actors.runtime.turns import seconds_waited
from jobs.config.loading import Invocation
from jobs.config.schema import Settings
from jobs.config.validation import with_values
from jobs.config.values import default_values, flatten, values_of
from jobs.planning.account import Account, duration
from jobs.planning.budget import FEWEST_PROMPTS, TIMED_KEYS, with_steps_for
from jobs.planning.choices import Choices
from jobs.planning.pricing import open_pricer
from jobs.reporting.console import counted, say

ANSWERING_SHARE = 0.5  # of the budget, which answering may take even if less was planned
LENGTH_KEYS = ("train.steps", "train.epochs")
PACE_KEYS = ("eval.every", "train.checkpoint_every")


def reopened(invocation: Invocation, earlier: Account) -> Invocation:
    """A build that ended before its first answer has saved its plan's choices. Let the hours decide theirs again."""
    settings, written = invocation.settings, invocation.written.keys
    keys = {key for key in (*TIMED_KEYS, *LENGTH_KEYS) if _is_the_plans(key, earlier, written, settings)}
    if keys & set(LENGTH_KEYS):
        keys |= set(LENGTH_KEYS) - written
    defaults = dict(flatten(default_values()))
    settings = with_values(settings, {key: defaults[key] for key in keys})
    return replace(invocation, settings=settings, given=invocation.given - keys)


def _is_the_plans(key: str, account: Account, written: set[str], settings: Settings) -> bool:
    chosen = account.chosen
    return key in chosen and key not in written and chosen[key] == dict(flatten(values_of(settings)))[key]


def _now() -> float:
    """Read a clock that stands still while the job waits for its turn."""
    return time.monotonic() - seconds_waited()


class Timekeeper:
    """It changes only what the plan chose, and revises `account` as it does."""

    def __init__(self, invocation: Invocation, account: Account, began: float) -> None:
        self.account = account
        self._written = invocation.written.keys
        self._hours = invocation.settings.plan.hours or math.inf
        self._began = began - seconds_waited()  # `began` is by time.monotonic, and this by `_now`

    def start_answering(self, settings: Settings, share_left: float) -> Callable[[int], bool]:
        """Return what says, of the number of questions asked, whether to stop. Earlier starts count as planned."""
        seconds = 3600 * self.account.hours["regenerate"]
        self._began -= (1 - share_left) * seconds
        may_stop = self._is_the_plans("data.limit", settings)
        sources = len(settings.data.path) if isinstance(settings.data.path, list) else 1
        deadline = self._began + max(seconds, ANSWERING_SHARE * 3600 * self._hours)
        return lambda asked: may_stop and asked >= FEWEST_PROMPTS * sources and _now() > deadline

    def stop_answering(self, limit: int) -> Choices:
        say(f"Answering has had its share of plan.hours, and stops after the first {limit:,} records of a source.")
        # The data has passed data.max_skipped, which its first records alone might not.
        changes = {"data.limit": limit, "data.max_skipped": 1.0}
        self.account = replace(self.account, chosen=self.account.chosen | changes)
        return changes

    def left_out(self, settings: Settings, records_read: int) -> dict[str, int]:
        if not (settings.data.limit and self._is_the_plans("data.limit", settings)):
            return {}
        return {
            f"comes after the first {settings.data.limit:,}, for which plan.hours had time": self.account.records
            - records_read
        }

    def fit_training(self, training: Settings) -> Choices:
        """Choose the steps anew, from the real answers and the time that is left."""
        if self._written & set(LENGTH_KEYS) or not any(self._is_the_plans(key, training) for key in LENGTH_KEYS):
            return {}
        opened = {*LENGTH_KEYS, *(key for key in PACE_KEYS if self._is_the_plans(key, training))}
        given = dict(flatten(values_of(training))).keys() - opened
        pricer = open_pricer(training, given, will_run=True, reads_eval=False)
        spent = (_now() - self._began) / 3600
        plan = with_steps_for(pricer, {}, self._hours - spent, ("train", "evaluate"))
        steps = plan.estimate.job.identity.steps
        hours = {"regenerate": spent, **{phase: plan.estimate.hours[phase] for phase in ("train", "evaluate")}}
        say(f"The answers took {duration(spent)}. The rest of plan.hours has room for {counted(steps, 'step')}.")
        hours["total"] = sum(hours.values())
        self.account = replace(self.account, chosen=self.account.chosen | plan.chosen, steps=steps, hours=hours)
        return plan.chosen

    def _is_the_plans(self, key: str, settings: Settings) -> bool:
        return _is_the_plans(key, self.account, self._written, settings)

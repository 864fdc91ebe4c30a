"""Time arms whose true speeds are known, beside a load that comes and goes, and count the verdicts.

python -m benchmarks.timing_noise REPEATS [eval's settings, for a tiny target]
"""

import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from dataclasses import replace

from actors.engines.protocol import EngineSetup
from actors.engines.transformers.engine import TransformersEngine
from actors.engines.trials import Timing, Trial, Visit, run_trial
from actors.runtime.hardware import Hardware
from jobs.evaluation.schedule import mixed, rounds_of
from jobs.evaluation.speeds import speedup
from jobs.evaluation.timing import time_arms
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.inputs.sources import data_sources, outputs_but_answers
from jobs.inputs.target import open_target
from jobs.launch.running import read_invocation
from pipeline.decoding.statistics import is_above, is_below
from pipeline.serving.figures import Arm

# Plain decoding, twice, and once more with a fifth added to its times, so that the truth is exact.
PLAIN, SAME, SLOWED = Arm("plain"), Arm("other", draft="same"), Arm("other", draft="slowed")
STRETCH = {PLAIN: 1.0, SAME: 1.0, SLOWED: 1.2}
PHASE_SECONDS = 1  # for which the disturber works or rests, on average: a few turns of a tiny target


def disturb() -> None:
    while True:
        end = time.monotonic() + random.expovariate(1 / PHASE_SECONDS)
        while time.monotonic() < end:
            continue
        time.sleep(random.expovariate(1 / PHASE_SECONDS))


def main(repeats: int, overrides: list[str]) -> None:
    settings = read_invocation("eval", overrides).settings
    target = open_target(settings.target)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed)
    sets = reader.prompt_sets(data_sources(settings.data, "held-out.jsonl", outputs_but_answers()))
    requests = mixed([request for own in reader.request_sets(sets).values() for request in own])
    options = decode_options(settings.decode)
    engine = TransformersEngine.starter(EngineSetup(target, "transformers"), Hardware("cpu", "float32", 1))("plain")
    rounds = rounds_of(settings.decode, len(requests), on_server=False)

    def visit(arm: Arm, trials: list[Trial]) -> Visit:
        def timed(trial: Trial) -> list[Timing]:
            return [replace(one, seconds=STRETCH[arm] * one.seconds) for one in run_trial(engine, trial, options)]

        return Visit({trial.load: timed(trial) for trial in trials}, {})

    verdicts: dict[Arm, Counter[str]] = {SAME: Counter(), SLOWED: Counter()}
    for _ in range(repeats):
        samples = time_arms(visit, [SAME, PLAIN, SLOWED], rounds, requests, options.max_new_tokens).reported
        for arm, counts in verdicts.items():
            ratio, interval = speedup(samples[PLAIN], samples[arm])
            counts["faster" if is_above(interval, 1) else "slower" if is_below(interval, 1) else "unclear"] += 1
            counts["intervals that hold the truth"] += interval is not None and interval[0] < STRETCH[arm] < interval[1]
            print(f"Against {arm.draft}: {ratio:.2f}, in {[round(end, 2) for end in interval or ()]}", flush=True)
    for arm, counts in verdicts.items():
        print(f"Against {arm.draft}: {dict(counts)}")


if __name__ == "__main__":
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # so the disturber halves our speed while it works
    multiprocessing.Process(target=disturb, daemon=True).start()
    main(int(sys.argv[1]), sys.argv[2:])

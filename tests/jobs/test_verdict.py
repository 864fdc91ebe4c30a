"""The rule of timing, and the verdict. The timings here are drawn, so that the truth is known."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from actors.engines.trials import Timing, Trial, Visit, run_trial
from jobs.cluster.places import reserve_places
from jobs.config.schema import DecodeSettings
from jobs.evaluation.arms import engine_to_time, proposals_to_try
from jobs.evaluation.schedule import mixed, rounds_of, turns
from jobs.evaluation.servers import server_visitor
from jobs.evaluation.speeds import break_even
from jobs.evaluation.standings import PLAIN, Standings
from jobs.evaluation.timing import time_arms
from jobs.evaluation.verdict import Evidence, judge
from jobs.resolving.layout import resolve_layout
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.serving.figures import Arm, Comparison
from pipeline.serving.pair import Pair
from tests import runs, tiny

OURS, FEWER, LOOKUP = Arm("drafter", 7), Arm("drafter", 3), Arm("lookup", 7)


def timed(speeds, *, prompts=48, loads=(1,), turn_noise=0.01, prompt_noise=0.02, seed=0, fails=(), room=99):
    """`speeds` has each arm's true speed, as a number or as a function of the load and the prompt."""
    random = np.random.default_rng(seed)
    luck = {arm: random.lognormal(0, prompt_noise, prompts) for arm in speeds}

    def visit(arm, trials):
        if arm in fails:
            return "It would not start."
        machine = random.lognormal(0, turn_noise)

        def timing(load, prompt):
            speed = speeds[arm](load, prompt) if callable(speeds[arm]) else speeds[arm]
            return Timing(100, 0.1, machine * luck[arm][prompt] / speed)

        fitting = [trial for trial in trials if trial.load <= room or arm != OURS]
        timings = {trial.load: [timing(trial.load, one.input_ids[0]) for one in trial.timed] for trial in fitting}
        left_out = {trial.load: "No room." for trial in trials if trial not in fitting}
        return Visit(timings, left_out, room, 750 if arm.kind == "drafter" else 1000)

    rounds = rounds_of(DecodeSettings(concurrency=list(loads)), prompts, on_server=True)
    result = time_arms(visit, list(speeds), rounds, [Request([number]) for number in range(prompts)], 100)
    return Standings(result, {arm: f"serve {arm.title}" for arm in speeds})


def verdict(standings, **changes):
    evidence = Evidence(
        server="SGLang",
        speed=standings.speed,
        rivals=standings.rivals,
        failed=list(standings.timed.failed),
        loads_not_run=list(standings.timed.left_out),
        accept_length=2.0,
        against=[],
        is_unseen=True,
    )
    return judge(replace(evidence, **changes))


@pytest.mark.parametrize(("turn_noise", "prompt_noise"), [(0.2, 0), (0, 0.2), (0.1, 0.1)])
def test_equal_arms_are_seldom_told_apart_whichever_the_noise(turn_noise, prompt_noise):
    noise = {"turn_noise": turn_noise, "prompt_noise": prompt_noise, "prompts": 18}
    verdicts = Counter(verdict(timed({OURS: 1, PLAIN: 1}, seed=seed, **noise))[0] for seed in range(200))
    assert verdicts["yes"] + verdicts["no"] <= 14


def test_the_winner_is_our_best_setting_and_the_verdict_shows_its_figures():
    standings = timed({OURS: 1.5, FEWER: 1.8, LOOKUP: 1.2, PLAIN: 1})
    deploy, reason = verdict(standings)
    (speed,) = standings.speed
    assert (deploy, standings.winner(deploy), speed.best_proposals, speed.rival) == ("yes", FEWER, 3, LOOKUP.title)
    assert speed.speedup_interval[0] < 1.8 < speed.speedup_interval[1]
    assert speed.gain_interval[0] < 1.5 < speed.gain_interval[1]
    assert (
        f"SGLang against lookup and plain decoding. Its speed over the fastest of them is {speed.gain:.2f} (" in reason
    )
    assert [one.speedup for one in standings.tried] == pytest.approx([1.5, 1.8, 1.2, 1], rel=0.03)
    assert standings.cache_lost == 0.25


def test_a_drafter_that_beats_plain_decoding_and_loses_to_lookup_is_not_deployed():
    standings = timed({OURS: 1.3, LOOKUP: 1.7, PLAIN: 1})
    assert (verdict(standings)[0], standings.winner("no")) == ("no", LOOKUP)


def test_the_setting_is_chosen_on_other_prompts_than_it_is_reported_on():
    standings = timed({OURS: 2, FEWER: lambda load, prompt: 3 if prompt < 16 else 1.5, PLAIN: 1})
    assert standings.winner("yes") == FEWER
    assert standings.speed[0].speedup == pytest.approx(1.5, rel=0.03)


def test_a_drafter_that_pays_only_at_low_loads_is_unclear_and_one_without_room_is_not_timed_there():
    speeds = {OURS: lambda load, prompt: 2 if load == 1 else 0.7, PLAIN: 1}
    deploy, reason = verdict(timed(speeds, loads=(1, 8)))
    assert deploy == "unclear"
    assert "faster at a load of 1 request, and slower at a load of 8 requests" in reason
    crowded = timed(speeds, loads=(1, 8), room=4)
    assert [[one.concurrency for one in tried.loads] for tried in crowded.tried] == [[1], [1]]
    deploy, reason = verdict(crowded)
    assert (deploy, "A load of 8 could not be timed" in reason) == ("unclear", True)


def test_what_keeps_a_fast_drafter_from_a_yes():
    fast = {OURS: 2, LOOKUP: 1.1, PLAIN: 1}
    worse = [Comparison("lookup", 3.0, -1.0, [-1.2, -0.8], "worse")]
    even, better = ([replace(worse[0], verdict=word)] for word in ("unclear", "better"))
    mtp = Arm("mtp", 3)
    assert verdict(timed(fast), against=worse)[0] == "yes"
    assert verdict(timed(fast, fails=[LOOKUP]), against=better)[0] == "yes"
    assert verdict(timed(fast), accept_length=1.0)[0] == "no"
    unclear = {
        "trained on the timed prompts": verdict(timed(fast), is_unseen=False),
        "Too few prompts": verdict(timed(fast, prompts=2)),
        "not clearly above lookup's": verdict(timed(fast, fails=[LOOKUP]), against=even),
        "MTP head may be faster": verdict(timed(fast | {mtp: 3}, fails=[mtp]), against=better),
        "timing of plain decoding failed": verdict(timed(fast, fails=[PLAIN])),
        "timing of the drafter with 7 proposals failed": verdict(timed(fast, fails=[OURS])),
    }
    for words, (deploy, reason) in unclear.items():
        assert (deploy, words in reason) == ("unclear", True), reason


def test_a_server_that_takes_its_actor_along_costs_only_its_own_arm(cluster, tmp_path):
    settings = runs.settings("cluster.max_restarts=0", command="eval")
    commands = {LOOKUP: "sh -c 'kill -s KILL $PPID'", PLAIN: "sh -c 'exit 3'"}
    with reserve_places(resolve_layout(settings, gpus=0), settings, tmp_path) as places:
        start_pool = partial(places.server_pool, "vllm", tiny.spec(), 16, None)
        with server_visitor(start_pool, commands, DecodeOptions(4)) as visit:
            assert "Gave up after 1 failure" in visit(LOOKUP, [])
            assert "ended with status 3" in visit(PLAIN, [])


@pytest.mark.parametrize("on_server", [False, True])
@pytest.mark.parametrize("prompts", [1, 2, 7, 200])
def test_no_prompt_is_timed_twice_at_a_load_or_runs_beside_itself(prompts, on_server):
    requests = mixed([Request([number % prompts]) for number in range(300)])
    rounds = rounds_of(DecodeSettings(concurrency=[1, 32]), len(requests), on_server)
    slots = [slot for own in rounds for slot in own]
    for load in (1, 32):
        own = [prompt for slot in slots if slot.load == load for prompt in slot.prompts]
        assert 0 < len(own) == len(set(own))
    assert not {one for slot in slots for one in slot.choosing} & {one for slot in slots for one in slot.reported}
    for trial in (slot.trial(requests, 10) for slot in slots if len(slot.prompts) < prompts):
        assert not any(request in trial.others for request in trial.timed)


def test_arms_take_turns_there_and_back():
    assert "".join(arm for _, arm in turns("AB", 4)) == "ABBAABBA"
    assert [proposals_to_try(count) for count in (1, 3, 7, 15)] == [[1], [3, 1], [7, 3], [15, 7, 3]]
    assert break_even({32: 0.5, 1: 3, 8: 2}) == pytest.approx(16)
    assert break_even({1: 3, 8: 2}) is break_even({1: 0.9, 8: 0.5}) is None


def test_the_load_is_full_for_as_long_as_a_timed_request_runs():
    from actors.engines.protocol import EngineSetup
    from actors.engines.transformers.engine import TransformersEngine
    from actors.runtime.hardware import Hardware

    engine = TransformersEngine.starter(EngineSetup(tiny.spec(), "transformers"), Hardware("cpu", "float32", 1))(
        "plain"
    )
    running, seen = set(), []

    class Watched:
        forget = engine.forget

        def submit(self, key, request, options):
            running.add(key)
            engine.submit(key, request, options)

        def collect(self):
            seen.append(len(running))
            done = engine.collect()
            running.difference_update(done)
            return done

    first, *others = map(Request, tiny.prompts())
    options = DecodeOptions(12)
    expected = [len(one.output_ids) for one in tiny.decoder().decode(others, options)]
    for load in (3, 1):
        running.clear(), seen.clear()
        timings = run_trial(Watched(), Trial(load, others, [first], 12), options)
        assert (set(seen), [one.tokens for one in timings]) == ({load}, expected)
        assert all(0 < one.first_token_seconds < one.seconds for one in timings)


@pytest.mark.parametrize(
    ("device", "overrides", "vocabulary", "engine"),
    [
        ("cuda", [], None, "sglang"),
        ("cuda", ["plan.serve_with=vllm"], None, "vllm"),
        ("cuda", ["target.engine=vllm"], None, "vllm"),
        ("cuda", [], 40, "transformers"),  # which SGLang does not serve
        ("cuda", ["decode.mask_drafter=true"], None, "transformers"),
        ("cpu", [], None, "transformers"),
    ],
)
def test_on_gpus_the_engine_that_will_serve_is_timed(device, overrides, vocabulary, engine):
    ours, other = (Pair.of_target(tiny.make_config(), tiny.spec(), size) for size in (None, vocabulary))
    assert engine_to_time(runs.settings(*overrides, command="eval"), device, tiny.spec(), ours, other).name == engine

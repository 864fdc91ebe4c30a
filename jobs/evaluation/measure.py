"""Measure a drafter, for `eval` and for the end of `train`: decode, time, and judge."""

import statistics
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path

import blockdraft
from actors.engines.description import Description
from actors.engines.registry import ENGINES
from actors.engines.trials import Trial, Visit
from actors.runtime.pool import Pool
from actors.target_worker import TargetWorker
from jobs.cluster.places import Places
from jobs.config.schema import LOOKUP
from jobs.evaluation.arms import engine_to_time, own_arms, server_arms
from jobs.evaluation.decoding import Asked, Decoded, decode_prompts, first_turns, in_pool
from jobs.evaluation.gguf_arms import TimedAnswers, check_servers_answer, gguf_arms, warming_briefly
from jobs.evaluation.schedule import mixed, rounds_of
from jobs.evaluation.servers import server_visitor
from jobs.evaluation.setup import MeasurementSetup, longest_request
from jobs.evaluation.speeds import break_even
from jobs.evaluation.standings import Standings
from jobs.evaluation.timing import Timed, Visitor, time_arms
from jobs.evaluation.verdict import Evidence, judge
from jobs.folders.outputs import SERVED_COPIES
from jobs.inputs.gguf import gguf_server
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.reporting.console import counted, say, warn
from pipeline.decoding.requests import Request
from pipeline.decoding.statistics import acceptance, by_context
from pipeline.files import write_json
from pipeline.serving.figures import Arm, Measurement
from pipeline.serving.pair import ServingBudget


def evaluate(
    setup: MeasurementSetup,
    budget: ServingBudget,
    places: Places,
    pool: Pool[TargetWorker],
    reader: PromptReader,
    folder: Path,
) -> Measurement:
    """Write generations.jsonl and summary.json. If a server is timed, the pool is closed to make room for it."""
    settings = setup.settings
    engine = gguf_server(settings) or _engine_at_hand(setup, places, pool)
    hardware = pool.result(pool.submit_to(0, TargetWorker.hardware_name))
    folder.mkdir(parents=True, exist_ok=True)
    dtype, versions = places.layout.dtype, {"blockdraft": blockdraft.__version__}
    if gguf_server(settings) or (engine.is_server and settings.decode.timed_loads):
        versions[engine.name] = pool.result(pool.submit_to(0, TargetWorker.usable_version, engine.name))
    if gguf_server(settings):
        pool.close()
        arms = gguf_arms(setup, budget, folder / SERVED_COPIES)
        timer, dtype = _Timer(setup, first_turns(setup), settings.decode.max_new_tokens), arms.precision
        with timer.visitor(engine, arms.commands, places, reader) as visit:
            visit = warming_briefly(visit)
            check_servers_answer(visit, arms, timer.requests[0])
            standings = timer.on_server(visit, arms.commands)
            decoded = decode_prompts(setup, TimedAnswers(visit, arms, standings.timed, timer.requests), reader)
    else:
        decoded = decode_prompts(setup, in_pool(setup, pool), reader)
        answer_tokens = round(statistics.fmean(len(one.output_ids) for one in decoded.ours.generations))
        timer = _Timer(setup, decoded.asked, answer_tokens)
        if engine.is_server and settings.decode.timed_loads:
            commands = server_arms(setup, decoded, engine, budget, dtype, folder / SERVED_COPIES)
            pool.close()
            with timer.visitor(engine, commands, places, reader) as visit:
                standings = timer.on_server(visit, commands)
        else:
            standings = timer.in_own_decoder(pool)
    measured = _measurement(setup, decoded, standings, engine, timer.is_unseen, dtype)
    measured = replace(measured, hardware=hardware, versions=versions, date=date.today().isoformat())
    decoded.write(folder / "generations.jsonl", reader)
    write_json(folder / "summary.json", asdict(measured))
    return measured


def _engine_at_hand(setup: MeasurementSetup, places: Places, pool: Pool[TargetWorker]) -> Description:
    running = ENGINES[setup.settings.target.engine]
    pairs = [one.pair for one in (setup.ours, *setup.others.values())]
    wanted = engine_to_time(setup.settings, places.layout.device, setup.target, *pairs)
    if wanted is running or pool.result(pool.submit_to(0, TargetWorker.usable_version, wanted.name)):
        return wanted
    if setup.settings.decode.timed_loads:
        warn(f"{wanted.title} is not installed, so blockdraft's own decoder is timed in its place.")
    return running


@dataclass(frozen=True)
class _Timer:
    setup: MeasurementSetup
    asked: list[Asked]
    answer_tokens: int  # of a usual answer

    @cached_property
    def is_unseen(self) -> bool:
        return not all(one.is_trained_on for one in self.asked)

    @cached_property
    def requests(self) -> list[Request]:
        return mixed([one.request for one in self.asked if not (one.is_trained_on and self.is_unseen)])

    def in_own_decoder(self, pool: Pool[TargetWorker]) -> Standings:
        drafts = own_arms(self.setup)
        options = decode_options(self.setup.settings.decode)

        def visit(arm: Arm, trials: list[Trial]) -> Visit:
            own = options if arm.kind == "drafter" else replace(options, confidence_threshold=0.0)
            return pool.result(pool.submit_to(0, TargetWorker.time, drafts[arm], trials, own))

        return self._time(visit, list(drafts), {})

    def visitor(
        self, server: Description, commands: dict[Arm, str], places: Places, reader: PromptReader
    ) -> AbstractContextManager[Visitor]:
        decode = self.setup.settings.decode
        if decode.timed_loads:
            say(f"Timing {counted(len(commands), 'command')} of {server.title}, each as a server, in turns.")
        longest = longest_request(self.setup.sets, decode)
        start_pool = partial(places.server_pool, server.name, self.setup.target, longest, reader.chat.options)
        return server_visitor(start_pool, commands, decode_options(decode))

    def on_server(self, visitor: Visitor, commands: dict[Arm, str]) -> Standings:
        return self._time(visitor, list(commands), commands)

    def _time(self, visitor: Visitor, arms: list[Arm], commands: dict[Arm, str]) -> Standings:
        decode = self.setup.settings.decode
        rounds = rounds_of(decode, len(self.requests), on_server=bool(commands))
        timed = time_arms(visitor, arms, rounds, self.requests, self.answer_tokens) if rounds else Timed()
        return Standings(timed, commands, is_greedy=not decode.temperature)


def _measurement(
    setup: MeasurementSetup, decoded: Decoded, standings: Standings, engine: Description, is_unseen: bool, dtype: str
) -> Measurement:
    settings = setup.settings
    timed = standings.timed
    accepted = acceptance(decoded.ours.counts)
    against = list(map(partial(decoded.against, proposals=setup.ours.pair.config.proposals), settings.eval.against))
    deploy, reason = judge(
        Evidence(
            server=engine.title if engine.is_server else None,
            speed=standings.speed,
            rivals=standings.rivals,
            failed=list(timed.failed),
            loads_not_run=sorted(timed.left_out),
            accept_length=accepted.accept_length,
            against=against,
            is_unseen=is_unseen,
        )
    )
    winner = standings.winner(deploy)
    identical = None if settings.decode.temperature else decoded.identical
    lengths = [len(one.request.input_ids) for one in decoded.asked]
    lookup = decoded.lookup_counts(setup.ours.pair.config.proposals) if LOOKUP in settings.eval.against else None
    longest_trained = setup.ours.pair.origin.longest_trained
    return Measurement(
        **asdict(accepted),
        **asdict(standings.at_lowest_load),
        deploy=deploy,
        deploy_reason=reason,
        winner=winner,
        command=standings.commands[winner] if winner else None,
        prompts_trained_on=None if setup.is_trained_on is None else sum(setup.is_trained_on),
        target=setup.target.source.name,
        draft=setup.ours.draft.path,
        weights_sha256=setup.weights_sha256,
        engine=engine.name if gguf_server(settings) else settings.target.engine,
        timed_with=engine.name if timed.reported else None,
        dtype=dtype,
        temperature=settings.decode.temperature,
        identical_prompts=identical,
        identical_to_plain=None if identical is None else identical == len(decoded.asked),
        batched=decoded.batched,
        speed=standings.speed,
        break_even_concurrency=break_even({one.concurrency: one.speedup for one in standings.speed}),
        sets={name: decoded.of_set(name) for name in setup.sets},
        against=against,
        by_context=by_context(lengths, decoded.ours.counts, lookup),
        longest_prompt=max(lengths),
        prompts_past_training=sum(length > longest_trained for length in lengths) if longest_trained else None,
        tried=standings.tried,
        not_timed=[*timed.failed.values(), *timed.left_out.values()],
        cache_lost=standings.cache_lost,
        most_running=timed.most_running,
        loads_not_run=sorted(timed.left_out),
    )

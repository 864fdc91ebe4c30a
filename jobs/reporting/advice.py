"""What a run's figures say: whether to deploy the drafter, and what would make it better."""

from jobs.reporting.console import counted
from pipeline.decoding.statistics import Score
from pipeline.serving.figures import Measurement

NOTICEABLE = 0.02  # a relative change in the held-out score
MANY_EPOCHS = 4
FEWEST_SCORES = 3


def load_advice(measured: Measurement) -> str:
    if not measured.loads_not_run:
        return _advice_on_loads(measured)
    unmeasured = (
        f"The engine has room for {counted(measured.most_running or 0, 'request')} at once, so the speed at "
        f"{' and '.join(map(str, measured.loads_not_run))} was not measured."
    )
    return f"{_advice_on_loads(measured)} {unmeasured}" if measured.speed else unmeasured


def _advice_on_loads(measured: Measurement) -> str:
    speed = measured.speed
    if not speed:
        return "Its speed was not compared with plain decoding's. Set decode.concurrency=[1,8,32] to measure that."
    paying = [one.concurrency for one in speed if one.speedup > 1]
    loads = [one.concurrency for one in speed]
    if not paying:
        return (
            f"It does not pay here: with {measured.engine} on this hardware, plain decoding is faster at every "
            "load measured. Measure it with the engine and the hardware that will serve it before you deploy it."
        )
    if paying == loads:
        more = "" if measured.loads_not_run else " Add larger loads to decode.concurrency to find where it breaks even."
        return f"It pays at every load measured, up to {counted(loads[-1], 'request')} at once.{more}"
    if loads[0] not in paying or measured.break_even_concurrency is None:
        return f"It pays only at {', '.join(map(str, paying))} running requests, which may be noise. Measure again."
    even = counted(round(measured.break_even_concurrency), "request")
    return (
        f"It pays under a light load, and breaks even near {even} at once on each engine. Above that, serve without it."
    )


def training_advice(scores: list[Score], epochs: float) -> str:
    """Read the held-out curve. A falling rate lifts its last stretch in any run, so the stretch before counts too."""
    if len(scores) < FEWEST_SCORES:
        return "The run has too few scores to tell whether more data or more steps would help. Lower eval.every."
    lengths = [(score.expected_greedy + score.expected_sampled) / 2 for score in scores]
    halfway = lengths[(len(lengths) - 1) // 2]
    gain = lengths[-1] / halfway - 1
    passes = "1 pass over the data" if f"{epochs:.2g}" == "1" else f"{epochs:.2g} passes over the data"
    if lengths[-1] < (1 - NOTICEABLE) * max(lengths):
        best = scores[lengths.index(max(lengths))].step
        return f"The score was higher at step {best} than at the end. More data would help, and more steps would not."
    if gain < NOTICEABLE:
        return f"The score has levelled off after {passes}. More steps would add little: add data, or layers."
    rise = f"The score rose by {gain:.0%} over the second half of the run, in {passes}."
    if epochs > MANY_EPOCHS:
        return f"{rise} More steps would help, and new data would help more than further passes."
    return f"{rise} More steps would help, even on the same data."


def difference_advice(measured: Measurement) -> str | None:
    """Explain outputs that differ from plain decoding's."""
    if measured.temperature:
        return "When sampling, outputs follow the target's distribution exactly, and so differ from run to run."
    if measured.dtype == "bfloat16":
        return (
            "In bf16, an output may differ from plain decoding's, and be just as much the target's own. Verifying a "
            "block adds numbers in another order than decoding one token does, as does any other batch size. Where "
            "two tokens are nearly tied, the rounding picks the other, and the answers part there."
        )
    if measured.identical_to_plain is False:
        return "In fp32, outputs differ only at a near-exact tie. If more than a few do, do not deploy this pair."
    return None

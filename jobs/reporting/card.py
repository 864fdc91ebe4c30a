"""The model card. One that the user has edited is never written over."""

import json
import re
import textwrap
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import TypeVar

from huggingface_hub import ModelCardData
from pydantic import TypeAdapter, ValidationError

from actors.engines.registry import refusals, remarks, serve_commands, sizing
from jobs.reporting.console import counted
from pipeline.files import digest, replacing
from pipeline.hub import looks_like_hub_id
from pipeline.serving.figures import Measurement
from pipeline.serving.folder import weights_digest
from pipeline.serving.origin import Origin
from pipeline.serving.pair import Pair, ServingBudget

CARD = "README.md"
TAG = "blockdraft"
SEAL = "<!-- blockdraft keeps this card if you edit it. "
LOCAL_TARGET = "YOUR_TARGET"  # stands on an uploaded card for a target that is not on the Hub
SUBJECT = re.compile(r"<!-- Written for (\{.*\}) -->")
UNCHECKED = "Its run had no full start-up check"
Summary = TypeVar("Summary")


@dataclass(frozen=True)
class Subject:
    """What a card was written for. It says so in a comment, which outlasts the user's edits."""

    drafter: str  # a digest of all that the figures depend on
    draft: str
    targets: list[str]

    @classmethod
    def of(cls, pair: Pair, draft: str, exported: Path) -> "Subject":
        drafter = digest([weights_digest(exported), pair.config.proposals, pair.is_retargeted])[:16]
        return cls(drafter, draft, sorted({pair.target_path, pair.origin.target or pair.target_path}))

    @classmethod
    def on(cls, card: str) -> "Subject | None":
        found = SUBJECT.search(card)
        try:
            return TypeAdapter(cls).validate_json(found[1]) if found else None
        except ValidationError:
            return None

    @property
    def comment(self) -> str:
        return "<!-- Written for {} -->".format(json.dumps(asdict(self)).replace(">", r"\u003e"))


@dataclass(frozen=True)
class DataCounts:
    kept: int
    skipped: int


@dataclass(frozen=True)
class Findings:
    """What a card takes from a run's summaries. Their free text may quote the user's data, and stays off it."""

    data: DataCounts | None = None
    start_up_check: str | None = None  # set where it was not whole
    measured: Measurement | None = None
    serving: ServingBudget | None = None


def read_findings(run: Path | None, pair: Pair, exported: Path) -> Findings:
    """The figures count only if they are of the very weights in `exported`, with this target."""
    if run is None:
        return Findings()
    findings = _read(Findings, run / "summary.json") or Findings()
    measured = _read(Measurement, run / "eval" / "summary.json")
    is_same = (
        measured is not None
        and pair.origin.trained_for is not None
        and not pair.is_retargeted
        and len(measured.acceptance_by_position) == pair.config.proposals
        and measured.weights_sha256 == weights_digest(exported)
    )
    return replace(findings, measured=measured if is_same else None)


def with_runs_budget(pair: Pair, run: Path | None) -> Pair:
    """Give the commands the memory arguments of the drafter's run, if they load the target as that did."""
    findings = _read(Findings, run / "summary.json") if run and not pair.is_retargeted else None
    budget = findings.serving if findings else None
    return replace(pair, budget=budget) if budget and budget.tensor_parallel == pair.tensor_parallel else pair


def _read(kind: type[Summary], file: Path) -> Summary | None:
    try:
        return TypeAdapter(kind).validate_json(file.read_bytes())
    except (OSError, ValidationError):
        return None


def card_file(folder: Path) -> Path:
    """Return README.md, or a name beside it if that was edited."""
    file = folder / CARD
    spare_names = (f"README.new{number if number > 1 else ''}.md" for number in count(1))
    while file.exists() and not is_unedited(text_of(file)):
        file = folder / next(spare_names)
    return file


def text_of(card: Path) -> str:
    return card.read_text(encoding="utf-8", errors="replace") if card.is_file() else ""


def write_model_card(pair: Pair, folder: Path, findings: Findings) -> Path:
    file = card_file(folder)
    with replacing(file) as partial:
        partial.write_text(sealed_card(pair, str(folder), folder, findings), encoding="utf-8")
    return file


def sealed_card(pair: Pair, draft: str, exported: Path, findings: Findings, licence: str | None = None) -> str:
    return sealed(f"{card_text(pair, draft, findings, licence)}{Subject.of(pair, draft, exported).comment}\n")


def sealed(text: str) -> str:
    return f"{text}{SEAL}{digest(text)[:16]} -->\n"


def is_unedited(card: str) -> bool:
    return card == sealed(card.rpartition(SEAL)[0])


def card_text(pair: Pair, draft: str, findings: Findings | None, licence: str | None = None) -> str:
    """`draft` is the folder or the Hub id that the commands name."""
    config = pair.config
    origin = pair.origin.public()
    target = origin.target or pair.target_path
    metadata = ModelCardData(
        base_model=target if looks_like_hub_id(target) else None,
        license=licence,
        tags=["speculative-decoding", TAG],
    )
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---\n# A {config.kind} drafter",
        f"It proposes {config.proposals} tokens a round, and {_relation(pair)}:",
        _as_code(target),
    ]
    if origin.target_is_adapter:
        paragraphs.append(
            "That is an adapter. The commands below serve it merged into its base model, which `blockdraft export` "
            "puts in the drafter's folder."
        )
    paragraphs += _template_options(origin)
    if pair.draft_vocabulary:
        paragraphs.append(f"It proposes only the {pair.draft_vocabulary:,} tokens that the target's answers use most.")
    paragraphs += ["## Accepted length", *_findings(findings or Findings(), pair), "## Serving", sizing(pair)]
    for engine, command in serve_commands(pair, draft).items():
        paragraphs += [f"{engine}:", _as_code(command), remarks(pair)[engine]]
    paragraphs += [f"Not with {engine}. {reason}" for engine, reason in refusals(pair).items()]
    if origin.step is not None:
        paragraphs += [
            "## Recipe",
            f"Exported after step {origin.step}. The target and the data are given by hash.",
            _as_code("\n".join(f"{name}: {json.dumps(value)}" for name, value in origin.recipe.items())),
        ]
    return "\n\n".join(filter(None, paragraphs)) + "\n\n"


def _relation(pair: Pair) -> str:
    if pair.is_retargeted:
        return "was trained for another target than this one, for which it is exported"
    return "works only with this target" if pair.origin.trained_for else "is exported for this target"


def _template_options(origin: Origin) -> list[str]:
    lines = [f"{name}: {json.dumps(value)}" for name, value in origin.template_options.items()]
    lines += [f"{name}: (withheld)" for name in origin.withheld_options]
    if not lines:
        return []
    return ["It was trained with these options of the chat template. Serve with the same:", _as_code("\n".join(lines))]


def _findings(findings: Findings, pair: Pair) -> list[str]:
    measured = findings.measured
    paragraphs = [_describe(measured) if measured else "Not measured for this export. `blockdraft eval` measures it."]
    if data := findings.data:
        paragraphs.append(f"Its training data had {counted(data.kept, 'usable record')}, and {data.skipped:,} skipped.")
    if findings.start_up_check or pair.is_unchecked:
        paragraphs.append(
            f"{UNCHECKED}: not every hidden state that it was trained on was compared with a reference. "
            "The run's summary.json says why."
        )
    return paragraphs


def _as_code(text: str) -> str:
    return textwrap.indent(text, "    ")


def _describe(measured: Measurement) -> str:
    interval = measured.accept_length_interval
    spread = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    text = (
        f"{measured.accept_length:.2f}{spread}, by real decoding of {measured.prompts} prompts "
        f"at temperature {measured.temperature:g} with the {measured.engine} engine."
    )
    if measured.prompts_trained_on:
        text += f" The drafter was trained on {measured.prompts_trained_on} of them, so expect less on new ones."
    speeds = [f"{one.speedup:.2f} times with {one.concurrency}" for one in measured.speed]
    if speeds:
        text += f"\n\nSpeed against plain decoding there, by the number of requests at once: {', '.join(speeds)}."
    return text

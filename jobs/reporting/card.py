"""The model card. One that the user has edited is never written over."""

import json
import re
import textwrap
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import TypeVar

from huggingface_hub import ModelCardData
from pydantic import TypeAdapter, ValidationError

from actors.engines.registry import GGUF_SERVER, refusals, sizing
from jobs.reporting import evidence
from jobs.reporting.console import counted
from jobs.reporting.serving import LoggedRequests, Offer, chosen_offer, drafter_offers, for_folder, refused_options
from jobs.reporting.withholding import private_options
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
    private: list[str] = field(default_factory=list)  # what else its commands have that is not for the Hub

    @classmethod
    def of(cls, pair: Pair, draft: str, exported: Path, rival: str | None = None) -> "Subject":
        drafter = digest([weights_digest(exported), pair.config.proposals, pair.is_retargeted])[:16]
        private = sorted({*private_options(pair), *filter(None, [rival, pair.target_gguf])})
        return cls(drafter, draft, sorted({pair.target_path, pair.origin.target or pair.target_path}), private)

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
    logged_requests: LoggedRequests = field(default_factory=LoggedRequests)

    @property
    def rival(self) -> str | None:
        """The folder of another drafter, if the command to run is that one's."""
        if self.measured is None or self.measured.winner is None or self.measured.command is None:
            return None
        return self.measured.winner.draft if self.measured.winner.kind == "other" else None

    def public(self) -> "Findings":
        """Leave out another drafter's command, which is as it was timed and so has local paths."""
        return replace(self, measured=replace(self.measured, command=None)) if self.measured and self.rival else self


def read_findings(run: Path | None, pair: Pair, exported: Path) -> Findings:
    """The figures count only if they are of the very weights in `exported`, with this target in this precision."""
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
        and (measured.engine != GGUF_SERVER.name or pair.gguf_precision in (None, measured.dtype))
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
    subject = Subject.of(pair, draft, exported, findings.rival)
    return sealed(f"{card_text(pair, draft, findings, licence)}{subject.comment}\n")


def sealed(text: str) -> str:
    return f"{text}{SEAL}{digest(text)[:16]} -->\n"


def is_unedited(card: str) -> bool:
    return card == sealed(card.rpartition(SEAL)[0])


def card_text(pair: Pair, draft: str, findings: Findings | None, licence: str | None = None) -> str:
    """`draft` is the folder or the Hub id that the commands name."""
    findings = findings or Findings()
    measured = for_folder(findings.measured, pair, draft) if findings.measured else None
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
    if measured is not None:
        paragraphs += ["## Should you deploy it?", *_verdict(measured, pair)]
    paragraphs += ["## Accepted length", *_findings(findings, pair), "## Serving", sizing(pair)]
    for offer in drafter_offers(measured, pair, draft).values():
        paragraphs += _offered(offer)
    paragraphs += [f"Not with {engine}. {reason}" for engine, reason in refusals(pair).items()]
    paragraphs += refused_options(pair, findings.logged_requests)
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
    paragraphs = _accepted(measured) if measured else ["Not measured for this export. `blockdraft eval` measures it."]
    paragraphs.append(evidence.past_training(measured, pair.origin))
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


def _as_table(table: evidence.Table) -> str:
    lines = [table.heads, [evidence.Cell("---")] * len(table.heads), *table.rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) if table else ""


def _offered(offer: Offer) -> list[str]:
    return [f"{offer.label}:", _as_code(offer.command), offer.remark]


def _verdict(measured: Measurement, pair: Pair) -> list[str]:
    paragraphs = [f"Deploy: {measured.deploy}. {measured.deploy_reason}"]
    if offer := chosen_offer(measured, pair):
        paragraphs += _offered(offer)
    elif measured.winner:
        paragraphs.append(f"The command to run is that of {measured.winner.title}, which the run's report has.")
    paragraphs += map(_as_table, (evidence.loads_table(measured), evidence.tried_table(measured)))
    return [*paragraphs, evidence.cache_lost(measured), evidence.conditions(measured)]


def _accepted(measured: Measurement) -> list[str]:
    how = f"by real decoding at temperature {measured.temperature:g} with the {measured.engine} engine"
    against = evidence.against_table(measured, names_drafters=False)
    tables = map(_as_table, (against, evidence.context_table(measured)))
    return [f"{evidence.accepted_length(measured)}, {how}.", evidence.trained_on(measured), *tables]

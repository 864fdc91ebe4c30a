"""What an exported drafter says of where it comes from."""

import re
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState

PREFIX = "blockdraft_"  # of each field's key in config.json
PRIVATE_OPTIONS = ".template-options.json"  # those that may hold a prompt's text. It is never uploaded.
MERGED_TARGET = "merged-target"  # the folder, in the drafter's, of an adapter merged into its base
CHOICE = re.compile(r"[a-z][a-z0-9_-]{0,11}")  # such as the `high` of `reasoning_effort`
NAMES_TEXT = re.compile(r"prompt|system|instruction|message|identity|persona|text|name|user", re.I)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Another trainer's drafter, or an early export, leaves most of these unknown."""

    target: str | None = None  # a folder or a Hub id
    target_revision: str | None = None
    target_fingerprint: str | None = None
    target_is_adapter: bool = False
    run: str | None = None  # its id. A drafter from no run of ours has a digest of its weights.
    step: int | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    longest_trained: int | None = None  # tokens, of a prompt with its reply
    too_long_records: int = 0  # of its data, which were left out or cut
    template_options: dict[str, Any] = field(default_factory=dict)
    withheld_options: list[str] = field(default_factory=list)  # the names of others, whose values are not at hand

    @classmethod
    def of_run(cls, state: RunState) -> "Origin":
        return cls(
            target=state.target_path,
            target_revision=state.target_commit,
            target_fingerprint=state.identity["target.path"],
            run=state.run_id,
            step=state.step,
            recipe=state.identity,
            longest_trained=state.longest_trained,
            too_long_records=state.too_long_records,
        )

    @property
    def trained_for(self) -> str | None:
        """The fingerprint of the target of its training, which an export for another target does not change."""
        return self.recipe.get("target.path")

    def naming(self, target: TargetSpec) -> "Origin":
        return replace(
            self,
            target=target.source.name,
            target_revision=target.source.commit,
            target_fingerprint=target.fingerprint[:16],
            target_is_adapter=target.adapter is not None,
        )

    def with_lengths_of(self, other: "Origin") -> "Origin":
        return replace(self, longest_trained=other.longest_trained, too_long_records=other.too_long_records)

    def is_same_run(self, other: "Origin") -> bool:
        """Early exports have no id, and go by their recipes. A folder may give its id to a second run."""
        if self.run and other.run:
            agree = all(other.recipe.get(key, value) == value for key, value in self.recipe.items())
            return self.run == other.run and agree
        return bool(self.recipe) and all(other.recipe.get(key) == value for key, value in self.recipe.items())

    def public(self) -> "Origin":
        """Withhold each template option that is more than a switch, a number or a choice."""
        shown = {name: value for name, value in self.template_options.items() if _is_no_text(name, value)}
        withheld = {*self.withheld_options, *self.template_options} - shown.keys()
        return replace(self, template_options=shown, withheld_options=sorted(withheld))

    def to_json(self) -> dict[str, Any]:
        return {PREFIX + name: value for name, value in asdict(self.public()).items() if value}


KEYS = {PREFIX + entry.name: entry.name for entry in fields(Origin)}


def _is_no_text(name: str, value: Any) -> bool:
    if isinstance(value, str):
        return bool(CHOICE.fullmatch(value)) and not NAMES_TEXT.search(name)
    return isinstance(value, int | float | None)

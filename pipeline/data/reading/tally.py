"""Account for every record that was read: kept, or skipped for a stated reason."""

from collections import Counter
from dataclasses import dataclass, field

from pipeline.errors import require

EXAMPLES = 10  # places kept for each reason
SHOWN = 3
REASONS = 50  # reasons quote the data, so they could be as many as the records
# Sound data has many records of these kinds, so they do not count towards data.max_skipped.
NO_CALL = "is a step of a trace or a log that holds no finished call to a model"
UNWANTED = "is labelled as a bad reply"
# How the reasons begin for which a record is too long.
NO_ROOM = "has a prompt that leaves no room to answer"
NO_REPLY_WITHIN = "has no reply within"


@dataclass
class Tally:
    kept: int = 0
    skipped: int = 0
    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)
    requests: int = 0  # the kept records that are logged requests
    options: dict[str, int] = field(default_factory=dict)  # how many of those set each option that may be refused

    def keep(self, refusable: tuple[str, ...] | None) -> None:
        self.kept += 1
        self.requests += refusable is not None
        for name in refusable or ():
            self.options[name] = self.options.get(name, 0) + 1

    def skip(self, where: str, reason: str) -> None:
        if reason not in self.counts and len(self.counts) >= REASONS:
            reason = "has some other fault"
        self.skipped += 1
        self.counts[reason] = self.counts.get(reason, 0) + 1
        if self.counts[reason] <= EXAMPLES:
            self.places.setdefault(reason, []).append(where)

    def lines(self) -> list[str]:
        lines = []
        for reason, count in Counter(self.counts).most_common():
            places = self.places[reason][:SHOWN]
            if count > SHOWN:
                places.append("...")
            lines.append(f"{count} skipped, where the record {reason}: {'; '.join(places)}")
        return lines

    def check(self, name: str, max_skipped: float) -> None:
        reasons = "".join(f"\n  {line}" for line in self.lines()[:5])
        require(self.kept or self.skipped, f"{name} has no records. Give data that is not empty.")
        require(self.kept, f"No record of {name} can be used. Mend the records, or the settings named here:{reasons}")
        faulty = self.skipped - self.counts.get(NO_CALL, 0) - self.counts.get(UNWANTED, 0)
        require(
            faulty <= max_skipped * (self.kept + faulty),
            f"{faulty} of the {self.kept + faulty} records of {name} cannot be used, more than "
            f"data.max_skipped={max_skipped} allows. Mend them, or raise that limit:{reasons}",
        )

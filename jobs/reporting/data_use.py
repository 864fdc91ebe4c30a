"""How much of the user's data a run could use, which stands beside its verdict."""

from dataclasses import dataclass

from jobs.reporting.console import counted
from pipeline.data.reading.tally import NO_REPLY_WITHIN, NO_ROOM


@dataclass(frozen=True)
class DataUse:
    """The fields count records, and are the keys of `data` in a run's summary.json."""

    kept: int
    skipped: int
    skipped_by_reason: dict[str, int]
    truncated: int

    @property
    def too_long(self) -> int:
        """Those that were left out or cut for their length."""
        reasons = self.skipped_by_reason.items()
        return self.truncated + sum(count for why, count in reasons if why.startswith((NO_ROOM, NO_REPLY_WITHIN)))

    @property
    def sentence(self) -> str:
        records = counted(self.kept + self.skipped, "record")
        used = (
            f"{self.skipped:,} of {records} could not be used." if self.skipped else f"Of {records}, none was skipped."
        )
        return f"{used} data.max_length cut {self.truncated:,} short." if self.truncated else used

    @property
    def reasons(self) -> list[str]:
        return [f"{count:,} skipped, where the record {reason}." for reason, count in self.skipped_by_reason.items()]

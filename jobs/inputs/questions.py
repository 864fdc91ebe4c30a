"""What `regenerate` asks: each reply of each conversation once, under the key that its answer has in the journal."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, count, repeat
from typing import Any

from jobs.config.schema import DataSettings
from jobs.inputs.prompts import PromptReader
from jobs.migrations.journals import as_released
from pipeline.data.chat.answering import SHORTEST_ANSWER, Question, content_key, without_replies
from pipeline.data.chat.keeping import example_to_answer, is_answered, kept_record
from pipeline.data.conversations.joining import Conversations, Membership
from pipeline.data.conversations.outline import JOINED_TO, Outline, joined_to_in, outline_of, reply_places
from pipeline.data.journal import Journal
from pipeline.data.reading.content import SkipRecord
from pipeline.data.reading.examples import Conversation, Example
from pipeline.data.reading.options import LOGGED_OPTIONS
from pipeline.data.reading.records import Record
from pipeline.data.reading.sources import Source
from pipeline.data.reading.tally import NO_ROOM, Tally
from pipeline.errors import require
from pipeline.files import digest

CHANGED = "The data changed while it was being answered. Run the same command again."


@dataclass(frozen=True)
class Entry:
    """A record of the answers."""

    key: str
    kept_turns: list[int] = field(default_factory=list)  # whose logged replies stay, as context
    kept_places: list[int] = field(default_factory=list)  # the same, among the messages
    joined_to: int | None = None
    refusable: tuple[str, ...] | None = None
    is_kept: bool = False  # it is copied with its logged replies, and nothing is asked

    def record(self, journal: Journal) -> dict[str, Any]:
        record = journal[self.key]
        for place, message in enumerate(record.get("messages", ())):
            if place in self.kept_places:
                message["weight"] = 0
        if self.refusable is not None:
            record = {**record, LOGGED_OPTIONS: " ".join(self.refusable) or "none"}
        return record if self.joined_to is None else {**record, JOINED_TO: f"{self.joined_to:016x}"}


class Questions:
    def __init__(
        self,
        sources: list[Source],
        data: DataSettings,
        reader: PromptReader,
        journal: Journal,
        longest: int,
        keep_replies: bool,
    ) -> None:
        """`longest` is the most tokens that a prompt and its answer may have."""
        self.tallies = [Tally() for _ in sources]
        self.repeats = 0  # records that are logged again, with the same reply
        self.replaced = 0  # records whose logged replies give way to new ones
        self.sampling: dict[str, Counter[float]] = defaultdict(Counter)  # what was logged, by decode's keys
        self.entries: dict[tuple[int, int], Entry] = {}  # by the number of the source, and of the record in it
        self._sources = sources
        self._data = data
        self._reader = reader
        self._journal = journal
        self._longest = longest
        self._keep_replies = keep_replies
        self._seen: Counter[str] = Counter()

        members = Conversations((self._outline(record) for _, record in chain(*self._records())), to_answer=True)
        for (place, record), member in zip(chain(*self._records()), members, strict=False):
            tally = self.tallies[place[0]]
            try:
                entry = self._entry(record, member)
                if member is not None and member.is_repeat and not entry.is_kept and entry.key not in journal.keys:
                    self.repeats += 1
                else:
                    self.entries[place] = entry
                tally.kept += 1
            except SkipRecord as reason:
                tally.skip(record.where, str(reason))

    @property
    def keys(self) -> set[str]:
        return {entry.key for entry in self.entries.values()}

    def missing(self, is_kept: bool) -> list[str]:
        """Return the keys that the journal lacks: of the records that are copied, or of those that are asked."""
        return [
            one.key for one in self.entries.values() if one.is_kept == is_kept and one.key not in self._journal.keys
        ]

    def kept(self, keys: Collection[str]) -> Iterator[tuple[str, Example]]:
        for place, record in chain(*self._records()):
            if (entry := self.entries.get(place)) and entry.key in keys:
                example = self._example_in(record)
                require(is_answered(example) and entry.key.startswith(_kept_key(example)), CHANGED)
                yield entry.key, example

    @property
    def answered_up_to(self) -> int | None:
        """The largest data.limit that leaves nothing to answer, unless all is answered."""
        places = (number for (_, number), entry in self.entries.items() if entry.key not in self._journal.keys)
        return min(places, default=None)

    def unanswered(self) -> Iterator[Question]:
        """Yield the questions from each source in turn, so that a job which is cut short has the start of each."""
        for place, record in heapq.merge(*self._records(), key=lambda placed: placed[0][1]):
            entry = self.entries.get(place)
            if entry is not None and not entry.is_kept and entry.key not in self._journal.keys:
                example = without_replies(self._example_in(record), entry.kept_turns)
                require(entry.key.startswith(content_key(example)), CHANGED)
                yield Question(entry.key, example, example.grammar or self._reader.grammar)

    def _records(self) -> list[Iterator[tuple[tuple[int, int], Record]]]:
        return [
            zip(zip(repeat(index), count()), source.records(self._data.columns), strict=False)
            for index, source in enumerate(self._sources)
        ]

    def _example_in(self, record: Record) -> Example:
        return example_to_answer(record, self._data.columns, self._keep_replies)

    def _outline(self, record: Record) -> Outline | None:
        try:
            return outline_of(self._example_in(record), self._reader.chat, record)
        except SkipRecord:
            return None

    def _entry(self, record: Record, member: Membership | None) -> Entry:
        example = self._example_in(record)
        if self._keep_replies and is_answered(example):
            key = self._numbered(_kept_key(example))
            return Entry(key, joined_to=joined_to_in(record), refusable=example.refusable, is_kept=True)
        self.replaced += is_answered(example)
        for name, value in (getattr(example, "sampling", None) or {}).items():
            self.sampling[name][value] += 1
        if member is None or not isinstance(example, Conversation):
            entry = Entry(self._numbered(content_key(example)), joined_to=member.conversation if member else None)
        elif self._keep_replies:  # its history stays as it is, so training can tell whose each reply is
            replies = (example.messages[place] for place in reply_places(example))
            logged = [turn for turn, reply in enumerate(replies) if reply["content"] is not None]
            key = self._numbered(content_key(without_replies(example, logged)))
            entry = Entry(key, logged, joined_to=joined_to_in(record))
        else:
            entry = self._entry_of_chat(example, member)
        if entry.key not in self._journal.keys:
            prompt = self._reader.prompt(without_replies(example, entry.kept_turns), record.where)
            if len(prompt.input_ids) + SHORTEST_ANSWER > self._longest:
                raise SkipRecord(f"{NO_ROOM} within data.max_length={self._longest}")
        return replace(entry, refusable=example.refusable)

    def _entry_of_chat(self, example: Conversation, member: Membership) -> Entry:
        """Return a chat's entry, under the key of an earlier answer if there is one that still serves.

        Which turns are a record's own changes as other records are added or removed, and its key changes with that.
        """
        places = reply_places(example)
        history = [turn for turn, place in enumerate(places[:-1]) if example.messages[place]["content"] is not None]
        kept = [turn for turn in history if self._data.last_turn_only or turn in member.others_turns]
        forms = [(example, kept), (example, history), (example, []), (as_released(example, self._reader.chat), [])]
        contents = [content_key(without_replies(*form)) for form in forms]
        keys = {content: self._numbered(content) for content in dict.fromkeys(contents)}
        key, only_last, *wholly = map(keys.__getitem__, contents)
        if key not in self._journal.keys:
            if only_last in self._journal.keys:
                key, kept = only_last, history
            else:
                key = next((one for one in wholly if self._reached_the_end(one, example)), key)
        outline = outline_of(example, self._reader.chat)
        joined_to = None if outline and member.conversation in outline.labels else member.conversation
        return Entry(key, kept, [places[turn] for turn in kept], joined_to)

    def _reached_the_end(self, key: str, example: Conversation) -> bool:
        return key in self._journal.keys and len(self._journal[key]["messages"]) == len(example.messages)

    def _numbered(self, content: str) -> str:
        self._seen[content] += 1
        return f"{content}-{self._seen[content]}"


def _kept_key(example: Example) -> str:
    return digest(kept_record(example))[:24]

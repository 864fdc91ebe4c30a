"""`blockdraft regenerate`: have the target write the replies, which are what the drafter has to predict."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from actors.answering import answer_all, answer_on_server
from actors.engines.registry import ENGINES
from jobs.cluster.places import check_split, gpus_at_hand, reserve_places
from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.folders.outputs import ANSWERS, JOURNAL, has_begun
from jobs.inputs.answer_settings import KEEP_REPLIES, answering_settings, journal_identity
from jobs.inputs.kept_replies import CANDIDATES, check_author
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.inputs.questions import CHANGED, Questions
from jobs.inputs.server import meet_server, open_server, within
from jobs.inputs.sources import data_sources, longest_sample, outputs_but_answers, refuse_test_sets, skipped_by_reason
from jobs.inputs.target import as_served, open_target
from jobs.launch.cli import main
from jobs.migrations.journals import upgrade_journal
from jobs.reporting.console import Bar, counted, say, warn
from jobs.resolving.layout import resolve_layout
from pipeline.data.chat.answering import Question
from pipeline.data.chat.dialogues import Dialogues, Records
from pipeline.data.chat.keeping import kept_record
from pipeline.data.chat.template import ChatFormat
from pipeline.data.chat.thinking import ThinkingFinder
from pipeline.data.journal import Journal
from pipeline.data.reading.sources import Source
from pipeline.errors import require
from pipeline.files import replacing
from pipeline.target.likeness import MOST_PROMPTS

COPIED_AT_ONCE = 200  # records


@dataclass(frozen=True)
class Answers:
    """The fields are the keys of the command's summary."""

    records: int
    truncated: int
    skipped_by_reason: dict[str, int]
    data: str


def run(invocation: Invocation) -> dict[str, Any]:
    settings = within(meet_server(invocation.settings), invocation.settings, invocation)
    with nullcontext(0) if settings.target.url else gpus_at_hand(settings) as gpus:
        answering = Answering(replace(invocation, settings=settings), gpus)
        answering.answer()
        return asdict(answering.finish())


class Answering:
    """Has the target answer the prompts. Creating it reads and checks them, and changes no stored answer."""

    def __init__(
        self, invocation: Invocation, gpus: int, on_progress: Callable[[int, int], None] = lambda done, records: None
    ) -> None:
        self._on_progress = on_progress
        folder = self._folder = invocation.folder
        settings = self._settings = answering_settings(invocation)
        if not settings.target.url:
            self._layout = resolve_layout(settings, gpus)
        self._sources = data_sources(settings.data, "prompts.jsonl", outputs_but_answers(folder))
        if not has_begun(folder):
            refuse_test_sets(self._sources)
        target = self._target = as_served(open_target(settings.target), settings)
        if not settings.target.url:
            ENGINES[settings.target.engine].check_target(target, None)
            check_split(settings.target, target, None)
        reader = self._reader = PromptReader(settings.data, settings.decode, target, settings.seed)
        upgrade_journal(folder / JOURNAL, target, reader.chat)
        self._journal = Journal(folder / JOURNAL, journal_identity(settings, target, reader), reader.chat.date)
        self._longest = longest_sample(settings.data, target)
        self._questions = self._questions_in(self._sources)
        for source, tally in zip(self._sources, self._questions.tallies, strict=True):
            reader.account(source, tally)
        self._asked = sum(not entry.is_kept for entry in self._questions.entries.values())
        self._unanswered = len(self._questions.missing(is_kept=False))

    def check_unchanged(self) -> None:
        """Refuse other prompts than those that the answers were written for."""
        with (self._folder / ANSWERS).open("rb") as lines:
            written = sum(1 for _ in lines)
        missing = len(self._questions.keys - self._journal.keys)
        require(
            missing <= self._journal.damaged_lines and written == len(self._questions.entries),
            f"{self._folder} holds a drafter that began on other prompts. "
            "Give those again, or choose another output_dir.",
        )

    @property
    def records_read(self) -> int:
        return sum(tally.kept + tally.skipped for tally in self._questions.tallies)

    @property
    def share_left(self) -> float:
        return self._unanswered / self._asked if self._asked else 1.0

    def answer(self, will_train: bool = False, is_enough: Callable[[int], bool] = lambda asked: False) -> int | None:
        """Answer until all is done, or until `is_enough` is true of the number of questions asked.

        If some are left, return the largest data.limit within which every record is answered.
        """
        journal = self._journal
        records = self._asked
        save_config(self._settings, self._folder, "regenerate")
        if self._unanswered and journal.damaged_lines:
            damaged = counted(journal.damaged_lines, "damaged line")
            warn(f"{journal.path} has {damaged}. Their records are answered again.")
        if self._questions.repeats:
            say(f"The logs hold {counted(self._questions.repeats, 'repeat')} of a request with its reply.")
        if self._unanswered and self._questions.replaced:
            say(
                f"The data has replies in {counted(self._questions.replaced, 'record')}. If the target wrote them, "
                f"{KEEP_REPLIES}=true trains on them without answering again."
            )
        if self._settings.regenerate.keep_replies:
            self._keep()
        self._tell_of_other_sampling()
        if self._unanswered < records:
            say(f"Resuming: {records - self._unanswered} of {records} records are answered already.")
        if self._unanswered:
            self._answer(will_train, is_enough)
        return self._questions.answered_up_to

    def finish(self) -> Answers:
        """Write the answers out, once all are in the journal."""
        records = len(self._questions.entries)
        result = self._folder / ANSWERS
        truncated = self._write_out(result)
        self._forget_deleted_records()
        say(f"{records} records are in {result}")
        if truncated:
            logged = " Logged replies that were cut off count too." * self._settings.regenerate.keep_replies
            say(
                f"{truncated} of them stop early, and are still trained on. An answer reached decode.max_new_tokens, "
                "regenerate.max_new_tokens or data.max_length, or the conversation could not go on, as after a tool "
                f"call.{logged}"
            )
        return Answers(records, truncated, skipped_by_reason(self._questions.tallies), str(result))

    def _questions_in(self, sources: list[Source]) -> Questions:
        settings = self._settings
        keep_replies = settings.regenerate.keep_replies
        return Questions(sources, settings.data, self._reader, self._journal, self._longest, keep_replies)

    def _tell_of_other_sampling(self) -> None:
        for name, logged in self._questions.sampling.items():
            ours = getattr(self._settings.decode, name)
            if others := Counter({value: count for value, count in logged.items() if value != ours}):
                (usual, _), *_ = others.most_common()
                say(
                    f"The answers are written with decode.{name}={ours:g}, and {counted(others.total(), 'request')} "
                    f"in the logs had another value, mostly {usual:g}. Set decode.{name} to that to match your traffic."
                )

    def _keep(self) -> None:
        """Copy the records that have their replies into the journal, once a sample of them has passed."""
        questions = self._questions
        if keys := questions.missing(is_kept=True):
            drawn = {keys[number * len(keys) // CANDIDATES] for number in range(CANDIDATES)}
            check_author(self._target, self._reader.chat, (example for _, example in questions.kept(drawn)))
            copies = ((key, kept_record(example)) for key, example in questions.kept(set(keys)))
            while some := dict(islice(copies, COPIED_AT_ONCE)):
                self._journal.add(some)
            require(not questions.missing(is_kept=True), CHANGED)
        kept = counted(len(questions.entries) - self._asked, "record")
        say(f"The logged replies of {kept} are kept, which leaves {self._asked:,} to answer.")

    def _answer(self, will_train: bool, is_enough: Callable[[int], bool]) -> None:
        count = self._unanswered
        before = self._asked - count
        asked = takewhile(lambda numbered: not is_enough(numbered[0]), enumerate(self._questions.unanswered(), before))
        questions = (question for _, question in asked)
        writing = self._on_server(questions) if self._settings.target.url else self._on_engines(questions, will_train)
        with writing as finished, Bar(count) as bar:
            done = 0
            for records in finished:
                self._journal.add(records)
                done += len(records)
                bar.update(done, "records answered")
                self._on_progress(before + done, before + count)
        require(done == count or is_enough(before + done), CHANGED)

    @contextmanager
    def _on_engines(self, questions: Iterator[Question], will_train: bool) -> Iterator[Iterator[Records]]:
        settings = self._settings
        options = decode_options(settings.decode)
        every_gpu = settings.regenerate.engines is None
        with (
            reserve_places(self._layout, settings, self._folder, every_gpu=every_gpu, will_train=will_train) as places,
            places.target_pool(
                self._target,
                options.batch_size,
                longest=self._longest,
                template_options=self._reader.chat.options,
                date=self._journal.date,
            ) as pool,
        ):
            yield answer_all(pool, questions, self._unanswered, options, settings.seed, self._longest)

    @contextmanager
    def _on_server(self, questions: Iterator[Question]) -> Iterator[Iterator[Records]]:
        settings = self._settings
        options = decode_options(settings.decode)
        chat = ChatFormat(self._target, self._reader.chat.options, self._journal.date)
        prompts = [chat.prompt(question.example) for question in islice(self._questions.unanswered(), MOST_PROMPTS)]
        require(prompts, CHANGED)
        with closing(open_server(settings, self._target)) as server:
            say("Comparing the server's model with the target, which runs once on this machine's processor.")
            served = server.check(prompts, self._longest)
            say(f"The server answers as {served.name}, up to {counted(options.batch_size, 'request')} at a time.")
            dialogues = Dialogues(chat, ThinkingFinder(self._target, chat.options))
            yield answer_on_server(server, dialogues, questions, options, settings.seed, self._longest)

    def _write_out(self, path: Path) -> int:
        """Write the answers in the order of the data, and count the truncated ones."""
        truncated = 0
        with replacing(path) as partial, partial.open("w", encoding="utf-8") as lines:
            for entry in self._questions.entries.values():
                record = entry.record(self._journal)
                truncated += record["truncated"]
                lines.write(json.dumps(record) + "\n")
        return truncated

    def _forget_deleted_records(self) -> None:
        """Drop the journal's answers to records that are no longer in the data.

        Records past `data.limit` are still in it. A Hub data set would have to be fetched whole to tell, so all stay.
        """
        wanted = self._questions.keys
        if self._journal.keys - wanted and self._settings.data.limit is not None:
            if any(source.hub for source in self._sources):
                return
            wanted |= self._questions_in([replace(source, limit=None) for source in self._sources]).keys
        if self._journal.keys - wanted or self._journal.damaged_lines:
            self._journal.keep_only(wanted)


if __name__ == "__main__":
    main("regenerate")

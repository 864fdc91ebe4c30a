"""What the user reads: one verdict with its command, the evidence for it, and the advice."""

import html
import json
import re
import shutil
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from io import StringIO
from types import SimpleNamespace

import pytest

from actors.engines.refused import REFUSED_OPTIONS
from jobs.launch import cli
from jobs.reporting import clock
from jobs.reporting.advice import difference_advice, training_advice
from pipeline.data.chat.answering import content_key
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.options import REFUSABLE
from pipeline.data.reading.recognising import recognise
from pipeline.data.reading.records import Record
from pipeline.decoding.statistics import Score
from pipeline.serving.figures import Arm, ArmUnderLoad, Comparison, Tried
from tests import runs, tiny
from tests.wandb_files import wandb_history

SECOND = tiny.ROOT / "tests" / "formats" / "2" / "folders"
ASKED = [{"role": "user", "content": "w1 w2"}]
OPTIONS = [{"min_p": 0.1}, {"min_p": 0.2, "logit_bias": {"3": 1}}, {"min_p": 0, "logit_bias": {}}]


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page.partition("</style>")[2])).split())


def export(folder, *overrides):
    cli.run("export", [f"output_dir={folder}", f"target.path={tiny.TARGET}", *overrides])
    return (folder / "README.md").read_text()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    records = [
        {
            "request": {"model": "m", "messages": chat["messages"][:1], **(OPTIONS[number] if number < 3 else {})},
            "response": {"choices": [{"message": chat["messages"][1], "finish_reason": "stop"}]},
        }
        for number, chat in enumerate(tiny.chat_records(44))
    ]
    return tiny.write_lines(tmp_path_factory.mktemp("logs") / "logs.jsonl", records)


@pytest.fixture(scope="module")
def built(cluster, logs, tmp_path_factory):
    """A build from logs, with two held-out prompts, and what it printed."""
    folder = tmp_path_factory.mktemp("report") / "run"
    with redirect_stdout(StringIO()) as said:
        runs.job(
            "build",
            folder,
            logs,
            "drafter=dflash",
            "train.steps=2",
            "decode.max_new_tokens=8",
            "decode.concurrency=[1]",
        )
    return folder, said.getvalue()


def texts_of(built):
    folder, said = built
    return said, words((folder / "report.html").read_text()), (folder / "draft" / "README.md").read_text()


def test_one_build_gives_one_verdict_everywhere_from_the_figures_shown(built):
    folder, said = built
    measured, summary, logged = runs.summary(folder / "eval"), runs.summary(folder), wandb_history(folder)
    for key in ("deploy", "deploy_reason", "command", "speed", "tried", "against"):
        assert summary[key] == measured[key]
    assert (logged["result/deploy"], logged["result/deploy_reason"]) == (
        [summary["deploy"]],
        [summary["deploy_reason"]],
    )
    (speed,) = summary["speed"]
    assert logged["result/speedup_at_1"] == [speed["speedup"]]
    for text in texts_of(built):
        assert re.findall(r"Deploy: (\w+)", text) == [summary["deploy"]]
        assert summary["deploy_reason"] in text
        assert f"{speed['speedup']:.2f}" in text
        assert "The speeds are those of blockdraft's own decoder." in text
        assert "pays" not in text
        assert "in batches" not in text
    assert said.endswith(f"Deploy: {summary['deploy']}. {summary['deploy_reason']}\n")
    assert re.match(r"dflash drafter for \S+ Deploy: ", texts_of(built)[1])


def test_eval_writes_a_report_with_its_own_verdict(built, logs, tmp_path, capsys):
    runs.job("eval", tmp_path, logs, f"draft={built[0] / 'draft'}", "data.limit=2", "decode.max_new_tokens=2")
    measured = runs.summary(tmp_path)
    page = words((tmp_path / "report.html").read_text())
    assert re.match(
        rf"dflash drafter for \S+ Deploy: {measured['deploy']} {re.escape(measured['deploy_reason'])}", page
    )
    assert "Sample generations" in page
    assert capsys.readouterr().out.endswith(f"Deploy: {measured['deploy']}. {measured['deploy_reason']}\n")


def test_two_prompts_are_too_few_to_say(built):
    for text in texts_of(built):
        assert "on 2 prompts (95% interval: too few prompts to say)" in text
        assert not re.search(r"\d\.\d\d to \+?\d\.\d\d", text)


def test_the_report_has_the_date_the_versions_the_hardware_and_the_whole_time(built):
    folder, _ = built
    measured, summary, page = runs.summary(folder / "eval"), runs.summary(folder), texts_of(built)[1]
    for fact in (measured["date"], measured["hardware"], f"blockdraft {measured['versions']['blockdraft']}"):
        assert fact in page
    whole = summary["whole_time"]
    assert (whole["jobs"], whole["is_complete"]) == (1, True)
    assert whole["seconds"] > (folder / "summary.json").stat().st_mtime - (folder / "plan.json").stat().st_mtime
    assert re.search(r"The whole run took [\d.]+ \w+\. .* The 2 steps took", page)


def test_the_clock_counts_a_job_that_was_killed_and_owns_up_to_work_that_it_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(clock, "SAVE_SECONDS", 0.01)
    (tmp_path / "metrics.jsonl").touch()
    first = clock.Clock(tmp_path)
    assert not (tmp_path / clock.CLOCK).exists()
    first.keep()
    kept_at = first.read().seconds
    runs.wait_until(lambda: json.loads((tmp_path / clock.CLOCK).read_text())["seconds"] > kept_at)
    second = clock.Clock(tmp_path).read()  # as after a kill: the first was never stopped
    first.stop()
    assert (second.seconds > kept_at, second.jobs, second.is_complete) == (True, 2, False)


def test_a_build_says_what_engines_refuse_and_how_many_logged_requests_set_it(built):
    assert runs.summary(built[0])["logged_requests"] == {"count": 44, "options": {"min_p": 2, "logit_bias": 1}}
    for text in texts_of(built):
        assert "SGLang refuses a request that sets min_p or beam_width" in text
        assert (
            "vLLM refuses a request that sets min_p or logit_bias. "
            "Of the 44 logged requests in the data, min_p is set in 2 and logit_bias is set in 1."
        ) in text


def test_training_on_the_logs_themselves_counts_the_same(logs, chats):
    def counted(data):
        (prepared,) = runs.opened_run(*runs.arguments("train", "/nonexistent", data)).record.data.prepared
        return prepared.tally.requests, prepared.tally.options

    assert (counted(logs), counted(chats)) == ((44, {"min_p": 2, "logit_bias": 1}), (0, {}))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": ASKED}, None),
        ({"prompt": "w1", "response": "w2", "model": "its author"}, None),
        ({"messages": ASKED, "model": "m"}, ()),
        ({"messages": ASKED, "min_p": "0.0", "logit_bias": "{}", "beam_width": 1}, ()),
        ({"messages": ASKED, "min_p": None, "logit_bias": '{"3": -100}'}, ("logit_bias",)),
        ({"request": {"messages": ASKED, "extra_body": {"min_p": 0.05}}}, ("min_p",)),
        ({"obj": {"input_ids": [1, 2], "sampling_params": {"beam_width": 4}}}, ("beam_width",)),
        ({"input_ids": [1, 2], "loss_mask": [0, 1], "logged_options": "min_p logit_bias"}, ("min_p", "logit_bias")),
    ],
)
def test_an_option_counts_where_a_request_asks_for_something_with_it(record, expected):
    example = recognise(Record("here", record), Columns(), need_response=False)
    assert example.refusable == expected
    assert content_key(example) == content_key(replace(example, refusable=None))  # which stored answers go by


def test_every_refused_option_is_counted():
    assert {name for names in REFUSED_OPTIONS.values() for name in names} == REFUSABLE.keys()


def won_by(winner, built, folder):
    """Return a copy of the run, with made-up figures of a server, and its winner's command."""
    run = shutil.copytree(built[0], folder)
    summary = runs.summary(run)
    summary["serving"]["arguments"]["vllm"] |= {"download_dir": "/home/me/models", "chat_template": "Be\n\nbrief"}
    (run / "summary.json").write_text(json.dumps(summary))
    measured = runs.summary(run / "eval")
    pace = measured["speed"][0]["tokens_per_second"]
    paces = {Arm("drafter", 3, "/old/draft"): 1.0, Arm("drafter", 1, "/old/draft"): pace, winner: 2 * pace}
    commands = {arm: f"vllm serve {tiny.TARGET} --as-timed {arm.draft}" for arm in paces}
    tried = [
        Tried(arm, commands[arm], own, None, [ArmUnderLoad(1, own, own, None, 0.1, 1)], 99)
        for arm, own in paces.items()
    ]
    measured |= {
        **{"timed_with": "vllm", "deploy": "no", "winner": asdict(winner), "command": commands[winner]},
        "tried": list(map(asdict, tried)),
        "against": [asdict(Comparison("/home/me/deployed", 2, -1, None, "unclear"))],
        "not_timed": ["/home/me/broken failed."],
    }
    (run / "eval" / "summary.json").write_text(json.dumps(measured))
    return run


def test_the_card_has_the_winners_command_first_and_the_drafters_best_below(built, tmp_path, capsys):
    run = won_by(Arm("lookup", 7), built, tmp_path / "run")
    top, _, rest = export(tmp_path / "out", f"draft={run}").partition("## Accepted length")
    (command,) = re.findall(r"vllm serve .*", top)
    assert '{"method": "ngram", "num_speculative_tokens": 7' in command
    assert "--download-dir /home/me/models" in command
    assert f'"model": "{tmp_path / "out"}", "num_speculative_tokens": 1}}' in rest
    assert command in capsys.readouterr().out.partition("Deploy: no.")[2]

    summary = runs.summary(run)
    summary["serving"]["tensor_parallel"] = 2
    (run / "summary.json").write_text(json.dumps(summary))
    top = export(tmp_path / "on-one-gpu", f"draft={run}").partition("## Accepted length")[0]
    assert "vllm serve" not in top
    assert "that of lookup with 7 proposals, which the run's report has" in top


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_uploaded_card_has_no_path_of_another_drafter_or_of_an_option(is_edited, built, hub, tmp_path):
    run = won_by(Arm("other", 5, "/home/me/deployed"), built, tmp_path / "run")
    card = export(tmp_path / "out", f"draft={run}")
    assert "--as-timed /home/me/deployed" in card
    if is_edited:
        (tmp_path / "out" / "README.md").write_text(card + "My notes.\n")
    export(tmp_path / "out", f"draft={run}", "export.push_to=me/drafter")
    uploaded = hub.repositories["me/drafter"]["files"]["README.md"].decode()
    for text in ("Deploy: no.", "another drafter", '"model": "me/drafter"', "--download-dir YOUR_VALUE"):
        assert text in uploaded
    for private in ("/home/me", "/old", "brief", str(tmp_path.parent), str(tiny.TARGET)):
        assert private not in uploaded


@pytest.mark.parametrize("run", [SECOND.parent.parent / "1" / "folders" / "train", SECOND / "train"])
def test_a_releases_summary_gives_a_card_without_its_speed(run, tmp_path):
    card = export(tmp_path, f"checkpoint={run}")
    assert ("1.00 on 1 prompt" if run.parent == SECOND else "Not measured") in card
    assert not re.search(r"Deploy: (yes|no)|1\.10|0\.68|Speed-up|logged request", card)
    assert "vLLM refuses a request that sets min_p or logit_bias." in card


def curve(*lengths, epochs=2, is_unseen=True):
    """The expected lengths rise in any case, and must not count."""
    return training_advice([Score(step, 1 + step, 1 + step, x) for step, x in enumerate(lengths)], epochs, is_unseen)


def test_the_advice_follows_the_headline_score():
    assert "even on the same data" in curve(1.5, 2, 2.4)
    assert "new data would help more" in curve(1.5, 2, 2.4, epochs=9)
    assert "levelled off" in curve(1.5, 2, 2.01)
    assert "higher at step 1" in curve(1.5, 2, 1.9)
    assert "too few" in curve(1.5, 2)
    assert "nearly tied" in difference_advice(SimpleNamespace(temperature=0, dtype="bfloat16"))


def test_a_score_that_stays_at_one_or_is_of_training_prompts_asks_for_no_more_steps():
    assert "stayed at 1.00" in curve(1, 1, 1)
    assert "cannot tell" in curve(1.5, 2, 2.4, is_unseen=False)


@pytest.mark.parametrize(("epochs", "text"), [(1, "1 pass "), (2.46, "2.5 passes"), (123.4, "120 passes")])
def test_passes_are_written_in_plain_digits(epochs, text):
    assert text in curve(1.5, 2, 2.4, epochs=epochs)

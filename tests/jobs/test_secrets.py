"""No secret is saved or shown, masking changes no result, and W&B gets no prompt."""

import json
import os
import subprocess
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from jobs.config.arguments import read_arguments
from jobs.config.keeping import KeptSettings, as_begun, deciding_values
from jobs.config.loading import WRITTEN_TO
from jobs.config.reference import entries
from jobs.config.saving import save_config
from jobs.config.schema import INPUTS
from jobs.config.secrets import masked, scrubbed
from jobs.config.validation import with_values
from jobs.config.values import is_among
from jobs.launch import cli
from jobs.launch.running import invocations_of
from pipeline.errors import UserError
from pipeline.files import cache_home
from pipeline.masking import storable
from tests import runs, tiny
from tests.wandb_files import wandb_history, wandb_parts

SECRET = "hunter2-0123456789"
GIVEN = f"data.template_options.service_token={SECRET}"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        *(({name: SECRET}, {name: "***"}) for name in ("admin_api_key", "hf_token", "ssl_keyfile_password", "apiKey")),
        *(({name: SECRET}, {name: "***"}) for name in ("accesskey", "authtoken", "hftoken", "db_pass", "dbpwd")),
        *(({name: "fast"},) * 2 for name in ("monkey", "hot_turkey", "bypass", "first_pass", "subtoken")),
        ({"url": "https://h/a?code=hush&dl=1&download=true"}, {"url": "https://h/a?***&dl=1&download=true"}),
        ({"credentials": {"user": [7]}}, {"credentials": {"user": ["***"]}}),
        ({"url": f"redis://me:{SECRET}@host:1"}, {"url": "redis://me:***@host:1"}),
        ({"url": f"https://host/a?b=1&token={SECRET}&c=2"}, {"url": "https://host/a?b=1&token=***&c=2"}),
        ({"extra": json.dumps({"secret_key": SECRET})}, {"extra": '{"secret_key": "***"}'}),
        *(
            ({"a": form.replace("X", SECRET)}, {"a": form.replace("X", "***")})
            for form in (
                *("https://X@host", "https://me@firm.example:X@host", "a://u:X@one,b://u:X@two", "s3://b/c?sig=X"),
                *("https://h/a?rlkey=X&dl=1", "https://h/a?code=X&b=X#c", "https://h/a?X", "Get https://h?code=X now"),
                *("Bearer X", "Api-Key: X", "Accept: a\nauthorization: Basic X", "Cookie: X", "--api-key X --fast"),
                *(
                    "host=a token=X",
                    "password = X",
                    "{token: X}",
                    '{"note": "in plain words", "key": "X"}',
                    "Call with api_key=X now.",
                ),
            )
        ),
        *(
            ({"url": f"s3://me:{odd}@host/a"}, {"url": "s3://me:***@host/a"})
            for odd in ("a/b", "a@b", "1/a#b?c@d", "$a")
        ),
        ({"headers": [f"Authorization: Bearer {SECRET}"]}, {"headers": ["Authorization: Bearer ***"]}),
        ({"headers": [["X-Api-Key", SECRET]]}, {"headers": [["X-Api-Key", "***"]]}),
        ({"argv": ["-v", "--token", SECRET, "-q"]}, {"argv": ["-v", "--token", "***", "-q"]}),
        ({"extra": json.dumps({"api_keys": [SECRET]})}, {"extra": '{"api_keys": ***'}),
        ({"extra": "api_key=key"}, {"extra": "api_key=***"}),
        *(({name: 5},) * 2 for name in ("mask_token_id", "max_total_tokens", "num_key_value_heads", "eos_token")),
        ({"api_key": None, "use_auth": True},) * 2,
    ],
)
def test_what_counts_as_a_secret(values, expected):
    assert masked(values) == expected


def url_with(secret):
    return f"none://me:{secret}/a@b@host/c"  # a scheme that nothing connects to


@cache
def keys_for_any_text():
    """The settings that the schema lets hold a URL, each with the form that it takes one in."""
    usual, forms = runs.settings(), {}
    for entry in entries(with_method=False):
        for value, form in ((url_with(SECRET), "'{}'"), ([url_with(SECRET)], "['{}']"), ({"a": "b"}, "{{a:'{}'}}")):
            with suppress(UserError):
                with_values(usual, {entry.key: value})
                forms.setdefault(entry.key, form)
    return forms


def files_in(*folders):
    return {file: file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()}


def test_a_secret_in_any_setting_is_in_no_message_and_no_file(chats, tmp_path, capsys):
    assert {"data.path", "target.options", "cluster.address", "wandb.tags"} < keys_for_any_text().keys()
    for number, (key, form) in enumerate(keys_for_any_text().items()):
        secret = f"planted{number:03d}"
        with suppress(SystemExit):
            given = f"{key}={form.format(url_with(secret))}"
            cli.main("prepare", runs.arguments("prepare", tmp_path / str(number), chats, given))
        assert secret not in "".join(capsys.readouterr()), key
    files = files_in(tmp_path, cache_home() / "prepared")
    assert sum(b"none://me:***@host/c" in data for data in files.values()) > 10
    assert [file for file, data in files.items() if b"planted" in data] == []


@pytest.mark.system
def test_a_build_shows_no_secret_and_keeps_private_prompts_private_and_leaves_no_temporary_files(tmp_path):
    run, caches, scratch = (tmp_path / name for name in ("run", "cache", "tmp"))
    scratch.mkdir()
    prompts = [{"prompt": f"w7 w8 w9 w7 w{number}"} for number in range(24)]
    source = tiny.write_lines(tmp_path / "prompts.jsonl", prompts)
    source.chmod(0o600)
    # The other settings name things that have to exist. The test above has them all.
    must_exist = (*INPUTS, *WRITTEN_TO, "target", "drafter", "data.columns", "decode", "cluster")
    forms = {key: form for key, form in keys_for_any_text().items() if not is_among(key, must_exist)}
    planted = [f"{key}={form.format(url_with(SECRET))}" for key, form in forms.items()]
    options = (GIVEN, f"data.template_options.headers=['Authorization: Bearer {SECRET}']")
    small = ("train.steps=2", "eval.prompts=1", "eval.every=1", "decode.max_new_tokens=4", "decode.concurrency=[1]")
    more = (*options, "data.template_options.system='Our own rules.'", "cache.budget_gb=1", "wandb.mode=offline")
    command = runs.command_line("build", run, source, *planted, *small, *more)
    key = "f" * 40
    variables = {"TMPDIR": str(scratch), "XDG_CACHE_HOME": str(caches), "WANDB_API_KEY": key, "WANDB_CONSOLE": "wrap"}
    result = subprocess.run(command, capture_output=True, env=runs.user_environment(**variables), umask=0o022)
    assert result.returncode == 0, result.stderr.decode()

    files = files_in(run, caches)
    shown = {**files, "console": result.stdout + result.stderr}
    assert [name for name, data in shown.items() if SECRET.encode() in data or key.encode() in data] == []
    assert [path.name for path in scratch.iterdir() if not path.name.startswith("torchinductor")] == []

    ids = tiny.read_lines(run / "eval" / "generations.jsonl")[0]["input_ids"][1:5]
    spellings = (b"w7 w8 w9 w7", json.dumps(ids)[1:-1].encode(), np.array(ids, "<i4").tobytes())
    holders = {file for file, data in files.items() if any(one in data for one in spellings)}
    assert {"data.jsonl", ".journal.jsonl", "tokens.bin", "report.html"} < {file.name for file in holders}
    holders.add(run / "draft" / ".template-options.json")  # with the system prompt
    holders |= {run / ".held-out-answers.json", *run.glob("logs/*"), *caches.glob("*/features/*.states")}
    assert {".log", ".states"} < {file.suffix for file in holders}
    assert {file.stat().st_mode & 0o777 for file in holders} == {0o600}
    assert {path.stat().st_mode & 0o777 for path in (run, run / "draft", *run.glob("draft/[!.]*"))} == {0o755, 0o644}

    uploaded = b"".join(files_in(run / "wandb").values())
    assert b"service_token" in uploaded and b"Deploy: " in uploaded
    assert not any(text in uploaded for text in (*spellings, b"Our own rules."))


@pytest.mark.parametrize(
    "flags", [["--help", "--all"], ["--cfg", "job"], ["--cfg", "all", "--resolve"], ["--info", "config"]]
)
@pytest.mark.parametrize("source", ["command line", "recipe", "environment"])
def test_no_way_of_showing_the_settings_shows_it(flags, source, tmp_path, monkeypatch, capsys):
    secret = f"{source[0]}-{len(flags)}-{flags[0][2]}-secret"  # a new one, which no earlier case has made known
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "mine.yaml").write_text(f"options: {{admin_api_key: {secret}}}")
    monkeypatch.setenv("ANY_NAME", secret)
    given = {
        "command line": [f"target.options.admin_api_key={secret}"],
        "recipe": [f"--config-dir={tmp_path}", "target=mine"],
        "environment": ["target.options.admin_api_key=${oc.env:ANY_NAME}"],
    }
    cli.run("train", [*given[source], *flags])
    shown = "".join(capsys.readouterr())
    assert "admin_api_key" in shown
    assert secret not in shown


def test_a_message_does_not_quote_it(capsys):
    with pytest.raises(SystemExit):
        cli.main("train", ["target.options.api_key=quoted)secret", "-x", "--password=another-one"])
    with pytest.raises(SystemExit):
        cli.main("train", ["target.options.api_key=quoted)secret"])
    shown = capsys.readouterr().err
    assert shown.count("\n") == 2
    assert not any(text in shown for text in ("secret", "another-one"))


def test_a_resume_takes_it_from_the_command_line_or_the_environment(cluster, chats, tmp_path, monkeypatch):
    runs.job("train", tmp_path, chats, GIVEN, "train.steps=1")
    with pytest.raises(UserError, match="service_token holds a secret, which is never saved"):
        cli.run("train", [f"output_dir={tmp_path}"])
    monkeypatch.setenv("MY_SERVICE", SECRET)
    cli.run("train", [f"output_dir={tmp_path}", GIVEN])
    assert "${oc.env:MY_SERVICE}" in (tmp_path / "config.yaml").read_text()
    assert runs.settings(f"output_dir={tmp_path}").data.template_options == {"service_token": SECRET}
    monkeypatch.delenv("MY_SERVICE")
    with pytest.raises(UserError, match="MY_SERVICE"):
        cli.run("train", [f"output_dir={tmp_path}"])


def test_one_switch_leaves_the_prompts_out_and_wandb_gets_every_score_in_one_run(cluster, chats, tmp_path):
    options = ("eval.prompts=2", "eval.every=1", "train.steps=3", "wandb.mode=offline")
    runs.job("train", tmp_path, chats, *options, "report.prompts=false")
    prompt = " ".join(
        f"w{token}" for token in tiny.read_lines(tmp_path / "eval/generations.jsonl")[0]["input_ids"][1:3]
    )

    def holders():
        files = [tmp_path / "report.html", *tmp_path.glob("wandb/offline*/**/*")]
        return {file for file in files if file.is_file() and prompt.encode() in file.read_bytes()}

    assert holders() == set()
    runs.job("train", tmp_path, chats, *options, "report.prompts=true")
    assert holders() == {tmp_path / "report.html"}

    logged = wandb_history(tmp_path)
    assert logged["held_out/step"] == logged["step"] == [1, 2, 3]
    starts = [next(record.run for record in part if record.HasField("run")) for part in wandb_parts(tmp_path)]
    assert [start.run_id for start in starts] == [(tmp_path / ".run-id").read_text()] * 2
    assert starts[1].resume


def test_cfg_masks_values_of_any_shape_and_a_sweep_stores_none(chats, tmp_path, capsys):
    (tmp_path / "target").mkdir()
    options = "{api_keys: [leak-one], password: 'a,leak-two', headers: {Authorization: Bearer leak-three}}"
    (tmp_path / "target" / "mine.yaml").write_text(f"options: {options}")
    cli.run("train", [f"--config-dir={tmp_path}", "target=mine", "--cfg", "job"])
    assert "leak-" not in capsys.readouterr().out
    sweep = ("-m", "data.max_length=64,65", GIVEN, f"hydra.sweep.dir={tmp_path / 'sweep'}")
    cli.run("prepare", runs.arguments("prepare", None, chats, *sweep))
    files = [file for file in (tmp_path / "sweep").rglob("*") if file.is_file()]
    assert tmp_path / "sweep" / "1" / "summary.json" in files
    assert not any(SECRET.encode() in file.read_bytes() for file in files)


@pytest.mark.parametrize("swept", [["target.options.api_key={}"], ["+k={}", "target.options.api_key=${{k}}"]])
def test_a_secret_that_is_swept_is_in_no_tag(swept):
    values = f"swept-{len(swept)}-one,swept-{len(swept)}-two"
    jobs = invocations_of("train", read_arguments(["-m", *(one.format(values) for one in swept)]))
    assert [job.settings.wandb.tags[0].partition("=")[2] for job in jobs] == ["***", "***"]


def test_ordinary_text_is_no_secret():
    values = {"decode": {"regex": '{"key": "[a-z]+"}'}, "system": "Reply with one token: yes or no"}
    assert masked(values) == values
    assert runs.settings("data.template_options.system='*** Rules ***'").data.template_options


def resumed(folder, *given, **from_python):
    """The settings that a run goes on with, if it began with these."""
    save_config(runs.invocation(*given, from_python=from_python).settings, folder, "train")
    return runs.settings(f"output_dir={folder}")


@pytest.mark.parametrize(
    "text",
    [
        *(
            "Reply as key=value pairs.",
            'Answer with {"key": "value"} alone.',
            "Format:\nkey: value",
            "请用key=value格式",
        ),
        *("See https://help.example/a?topic=billing for more.", "Answer in one pass: be brief.", "monkey=banana"),
        *("The secret: be brief.", "***", 'Rule: "***", then ***bold***', "hf://datasets/me/logs@main/a.jsonl"),
    ],
)
def test_text_comes_back_from_a_saved_run_as_it_was(text, tmp_path):
    options = {"system_prompt": text}
    assert resumed(tmp_path, data={"template_options": options}).data.template_options == options
    assert scrubbed(text) == text


def test_a_word_in_a_query_is_hidden_there_alone_and_is_asked_for_again(tmp_path):
    with pytest.raises(UserError, match=r"data\.path holds a secret"):
        resumed(tmp_path, data={"path": "none://host/a.jsonl?code=autumn"})
    assert "autumn" not in (tmp_path / "config.yaml").read_text()
    assert scrubbed("outputs/autumn from none://host?code=autumn") == "outputs/autumn from none://host?***"


def test_the_name_of_a_folder_or_a_stage_is_no_secret(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runs.job("export", "token=abcd", None, f"checkpoint={tiny.ROOT}/tests/formats/1/folders/train")
    assert f"--speculative-draft-model-path {tmp_path}/token=abcd" in capsys.readouterr().out
    assert f"output_dir: {tmp_path}/token=abcd" in (tmp_path / "token=abcd" / "config.yaml").read_text()
    stage = {"schedule.stages.next_token": {"share": 0.5, "terms": {"ce": 1}}, "schedule.stages.lk.share": 0.25}
    assert resumed(tmp_path, "schedule.stages.e2e_tv.share=0.25", **stage).schedule.stages["next_token"].share == 0.5


@pytest.mark.parametrize(
    "value",
    ["a://me:X@host", "Call with api_key=X now.", "api_key=X\\", ["Authorization: Bearer X"], {"auth": {"user": "X"}}],
)
def test_a_saved_secret_comes_back_whole_or_is_asked_for(value, tmp_path, monkeypatch):
    options = json.loads(json.dumps({"a": value}).replace("X", SECRET))
    with pytest.raises(UserError, match=r"template_options\.a\S* holds a secret"):
        resumed(tmp_path, data={"template_options": options})
    monkeypatch.setenv("MY_TOKEN", SECRET + "\\" * str(value).endswith("\\"))
    options["under_a_plain_name"] = f"with {os.environ['MY_TOKEN']} inside"
    assert resumed(tmp_path, data={"template_options": options}).data.template_options == options
    assert SECRET not in (tmp_path / "config.yaml").read_text()


def test_a_sentence_that_the_second_release_masked_is_asked_for(tmp_path):
    resumed(tmp_path, "data.template_options.system='Reply as key=value pairs.'")
    file = tmp_path / "config.yaml"
    file.write_text(file.read_text().replace("key=value", "key=***"))
    with pytest.raises(UserError, match="Give it again"):
        runs.settings(f"output_dir={tmp_path}")


def test_a_run_that_keeps_its_options_under_an_edited_recipe_keeps_no_mask(tmp_path):
    def with_recipe(options):
        (tmp_path / "mine.yaml").write_text(json.dumps({"data": {"template_options": options}}))
        return runs.invocation(f"--config-dir={tmp_path}", "--config-name=mine")

    began = with_recipe({"api_key": 12345, "effort": "low"})
    kept = KeptSettings(deciding_values(began.settings), began.written.choices)
    assert as_begun(with_recipe({"api_key": 12345, "effort": "high"}), kept)[0] == began.settings
    with pytest.raises(UserError, match=r"data\.template_options\.api_key holds a secret"):
        as_begun(with_recipe({"effort": "low"}), kept)


@pytest.mark.parametrize("store", [storable, dict], ids=["today", "as both releases did"])
def test_answers_are_taken_with_the_secret_that_they_were_made_with_and_no_other(store, tmp_path):
    stored = {"template_options": json.dumps(store({"service_token": SECRET}))}
    record = tiny.read_lines(tiny.ROOT / "tests/formats/2/folders/built/data.jsonl")[0] | stored
    answers = tiny.write_lines(tmp_path / "answers.jsonl", [record])
    assert runs.summary(runs.job("prepare", tmp_path / "out", answers, GIVEN))["kept"] == 1
    with pytest.raises(UserError, match="regenerated with") as refusal:
        runs.job("prepare", tmp_path / "out", answers, "data.template_options.service_token=one-more")
    assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("swept", [["data.template_options.a={}"], ["+k={}", "data.template_options.a=${{k}}"]])
def test_text_for_the_template_that_is_swept_is_in_no_tag(swept):
    jobs = invocations_of("train", read_arguments(["-m", "seed=1,2", *(one.format("brief,long") for one in swept)]))
    tags = {tag for job in jobs for tag in job.settings.wandb.tags}
    assert len(tags) == 4 and "seed=1" in tags and not any("brief" in tag for tag in tags)

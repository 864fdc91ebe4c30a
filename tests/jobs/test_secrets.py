"""No secret is saved or shown, and prompts need not be."""

import json
import subprocess

import pytest

from jobs.config.arguments import read_arguments
from jobs.config.secrets import masked
from jobs.launch import cli
from jobs.launch.running import invocations_of
from pipeline.errors import UserError
from tests import runs, tiny
from tests.wandb_files import wandb_history, wandb_parts

SECRET = "hunter2-0123456789"
GIVEN = f"data.template_options.service_token={SECRET}"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        *(({name: SECRET}, {name: "***"}) for name in ("admin_api_key", "hf_token", "ssl_keyfile_password", "apiKey")),
        ({"credentials": {"user": [7]}}, {"credentials": {"user": ["***"]}}),
        ({"url": f"redis://me:{SECRET}@host:1"}, {"url": "redis://me:***@host:1"}),
        ({"url": f"https://host/a?b=1&token={SECRET}&c=2"}, {"url": "https://host/a?b=1&token=***&c=2"}),
        ({"extra": json.dumps({"secret_key": SECRET})}, {"extra": '{"secret_key": "***"}'}),
        *(({name: 5},) * 2 for name in ("mask_token_id", "max_total_tokens", "num_key_value_heads", "eos_token")),
        ({"api_key": None, "use_auth": True},) * 2,
    ],
)
def test_what_counts_as_a_secret(values, expected):
    assert masked(values) == expected


@pytest.mark.system
def test_after_a_run_the_secret_is_in_no_file_and_nothing_is_left_in_the_temporary_folder(chats, tmp_path):
    (tmp_path / "tmp").mkdir()
    command = runs.command_line("train", tmp_path / "run", chats, GIVEN, "wandb.mode=offline", "eval.prompts=1")
    key = "f" * 40
    environment = runs.user_environment(TMPDIR=str(tmp_path / "tmp"), WANDB_API_KEY=key)
    result = subprocess.run(command, capture_output=True, env=environment, check=True)
    files = {file: file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()}
    files["console"] = result.stdout + result.stderr
    assert [name for name, data in files.items() if SECRET.encode() in data or key.encode() in data] == []
    assert any(b"service_token" in data for name, data in files.items() if str(name).endswith(".wandb"))
    assert [path.name for path in (tmp_path / "tmp").iterdir() if not path.name.startswith("torchinductor")] == []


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
        return {file.suffix for file in files if file.is_file() and prompt.encode() in file.read_bytes()}

    assert holders() == set()
    runs.job("train", tmp_path, chats, *options, "report.prompts=true")
    assert holders() == {".html"}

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
    values = {"regex": '{"key": "[a-z]+"}', "system": "Reply with one token: yes or no"}
    assert masked(values) == values
    assert runs.settings("data.template_options.system='*** Rules ***'").data.template_options

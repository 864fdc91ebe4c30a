"""The manual's commands, keys, paths and links are real ones."""

import re
import shlex
from dataclasses import fields

import pytest

from jobs.config.arguments import key_of, parsed
from jobs.config.reference import entries, group_choices
from jobs.config.validation import with_values
from jobs.config.values import GROUPS, default_values, is_among
from jobs.launch.commands import COMMANDS
from jobs.planning.account import Account
from jobs.reporting.metrics import StepMetrics
from pipeline.serving import figures
from tests import runs, tiny

PAGES = {
    str(file.relative_to(tiny.ROOT)): file.read_text(encoding="utf-8")
    for file in (*tiny.ROOT.glob("*.md"), *sorted(tiny.ROOT.glob("docs/*.md")))
}
INTERNALS = ("docs/architecture.md", "docs/extending.md")
FOLDERS = ("actors", "benchmarks", "conf", "docker", "jobs", "pipeline", "tests")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
COMMAND = re.compile(rf"(?:blockdraft |python -m jobs\.|--rm job )({'|'.join(COMMANDS)}) ([^#\n]*)")


def blocks(page):
    return [text.replace("\\\n", " ") for kind, text in BLOCK.findall(PAGES[page]) if kind in ("bash", "yaml")]


def prose(page):
    return BLOCK.sub("", PAGES[page])


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def leads_nowhere(link, folder):
    path, _, anchor = link.partition("#")
    file = (folder / path).resolve()
    return not file.exists() or (anchor and anchor not in anchors(str(file.relative_to(tiny.ROOT.resolve()))))


def test_every_shown_command_composes_from_keys_that_it_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs/plan").mkdir(parents=True)
    (tmp_path / "outputs/plan/recipe.yaml").write_text("seed: 0\n")
    shown = [found for page in PAGES for block in blocks(page) for found in COMMAND.findall(block)]
    assert {command for command, _ in shown} == set(COMMANDS)
    for command, line in shown:
        arguments = shlex.split(re.sub(r"\$\w+", "VALUE", line))
        runs.invocation(*arguments, command=command)
        keys = {key_of(argument) for argument in arguments if "=" in argument} - {"output_dir", *GROUPS}
        assert [key for key in keys if not is_among(key, COMMANDS[command].sections)] == [], line


def test_every_key_in_the_text_exists_and_takes_the_value_shown():
    setting = re.compile(rf"({'|'.join(default_values())})(\.\w+)+(?<!\.json)(?<!\.jsonl)(?<!\.html)(?<!\.gguf)(=.*)?")
    words = {word.strip("'") for page in PAGES for span in quoted(prose(page)) for word in span.split()}
    named = {word for word in words if setting.fullmatch(word)}
    assert {word for word in named if "=" not in word} - {entry.key for entry in entries()} == set()

    usual = runs.settings("experiment=demo")
    overrides = [parsed(word) for word in named if "=" in word and "${" not in word and "tv_squared" not in word]
    assert len(overrides) > 20
    for one in overrides:
        for value in one.value().list if one.is_sweep_override() else [one.value()]:
            with_values(usual, {one.key_or_group: value})

    chosen = {tuple(word.split("=")) for word in words if re.fullmatch(rf"({'|'.join(GROUPS)})=\w+", word)}
    shipped = {(group, name) for group, names in group_choices().items() for name in names}
    assert chosen - shipped == {("drafter", "echo"), ("experiment", "mine")}  # which the reader writes


def test_every_group_is_listed_and_the_listed_figures_are_written():
    choices = [name for names in group_choices().values() for name in names if not re.match(r"qwen3_\db_", name)]
    assert set(choices) - set(quoted(prose("docs/configuration.md"))) == set()
    first_cells = re.findall(r"^\| (`.*?) \|", prose("docs/files.md"), re.M)
    written = {field.name for kind in (figures.Measurement, StepMetrics, Account) for field in fields(kind)}
    assert set(quoted(" ".join(first_cells))) - written == {"loss_TERM"}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_paths_and_programs_exist(page):
    file = tiny.ROOT / page
    links = [link for link in re.findall(r"\]\(([^)]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if leads_nowhere(file.name + link if link[0] == "#" else link, file.parent)] == []

    code = " ".join([*quoted(prose(page)), *blocks(page)])
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w/.]*", code)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"\bbenchmarks\.([a-z_]+)", code)]
    yours = ("docker/.env", "pipeline/drafters/echo", "conf/drafter/echo", "actors/engines/swift")
    assert [path for path in paths if not (tiny.ROOT / path).exists() and not path.startswith(yours)] == []
    targets = re.findall(r"^([\w./-]+):", (tiny.ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"\bmake ([\w./-]+)", code)) - set(targets) == set()

    assert page in INTERNALS or not re.search(r"\btests[./]", code), "A user's page sends nobody into the tests"
    assert page == "README.md" or f"]({page})" in PAGES["README.md"]
    for block in blocks(page):
        if re.search(r"\bray |docker |SBATCH|RayJob|sglang\b|vllm serve|target\.url|push_to|test-gpu", block):
            assert re.search(r"^# Needs ", block, re.M), block


def test_the_pages_that_the_source_names_exist():
    files = [file for folder in FOLDERS for file in (tiny.ROOT / folder).rglob("*") if file.suffix in (".py", ".yaml")]
    named = {link for file in files for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", file.read_text())}
    assert "docs/targets.md" in named
    assert [link for link in named if leads_nowhere(link, tiny.ROOT)] == []

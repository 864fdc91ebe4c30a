"""A mistake gets one message that names it, before Ray starts."""

import subprocess

import pytest

import jobs.cluster.places
from pipeline.errors import UserError
from tests import runs, tiny

DRAFT = f"draft={tiny.GOLDEN / 'drafts' / 'dflash'}"


@pytest.fixture(autouse=True)
def ray_must_not_start(monkeypatch):
    monkeypatch.setattr(
        jobs.cluster.places, "connected", lambda *_: pytest.fail("the mistake was not caught before Ray")
    )


@pytest.mark.parametrize(
    ("command", "overrides", "message"),
    [
        ("train", ["train.stpes=3"], "no setting train.stpes. Did you mean train.steps?"),
        ("train", ["+train.stpes=3"], "no setting train.stpes"),
        ("train", ["steps=3"], "Did you mean train.steps?"),
        ("train", ["train.steps"], "key=value"),
        ("train", ["train.steps=0"], "train.steps is 0"),
        ("train", ["train.steps=many"], "train.steps is 'many'"),
        ("train", ["train.learning_rate=nan"], "train.learning_rate is nan"),
        ("train", ["cluster.trainers=-1"], "cluster.trainers is -1"),
        ("train", ["drafter=eagle"], "no drafter 'eagle'. Choose one of: dflash"),
        ("train", ["experiment=none"], "no experiment 'none'"),
        ("train", ["drafter.layer=2"], "no setting drafter.layer. Did you mean layers?"),
        ("train", ["drafter=dflash", "drafter.markov_rank=4"], "dflash has no setting drafter.markov_rank"),
        ("train", ["drafter.proposals=0"], "drafter.proposals is 0"),
        ("train", ["drafter.layers=0"], "drafter.layers"),
        ("train", ["drafter.taps=[1,1]"], "drafter.taps"),
        ("train", ["drafter.taps=[3,1]"], "drafter.taps"),
        ("train", ["drafter.taps=[1,5]"], "cannot tap the target's last layer"),
        ("train", ["drafter.taps=abc"], "drafter.taps"),
        ("train", ["drafter.mask_token_id=48"], "outside the target's 48 embedding rows"),
        ("train", ["drafter.layer_types=[sliding_attention]"], "drafter.sliding_window is None"),
        ("train", ["drafter.rope_parameters.rope_type=nonsense"], "drafter.rope_parameters"),
        ("train", ["drafter.rope_parameters.rope_type=yarn"], "drafter.rope_parameters"),
        ("train", ["schedule.stages.lk.terms.lk=1"], "no loss term 'lk'"),
        ("train", ["schedule.stages.lk.wieghting=decay"], "no setting schedule.stages.lk.wieghting"),
        ("train", ["schedule.stages.lk.own_terms.confidance=1"], "no drafter has the loss 'confidance'"),
        ("train", ["target.engine=tgi"], "target.engine is 'tgi'"),
        ("train", ["target.tensor_parallel=2"], "target.engine=sglang"),
        ("train", ["target.path=/no/such/model"], "no folder /no/such/model"),
        ("train", ["data.path=no such, file.jsonl"], "no file or folder no such, file.jsonl"),
        ("train", ["data.weights=[1,2]"], "Give one weight each"),
        ("train", ["eval.path=missing.jsonl"], "eval.path: there is no file"),
        ("train", ["train.init_from=/no/draft"], "train.init_from: there is no folder"),
        ("train", ["cluster.share_gpu=true", "cluster.trainers=2"], "cluster.share_gpu"),
        ("train", [f"data.path={tiny.GOLDEN / 'prompts.jsonl'}"], "blockdraft regenerate"),
        ("train", ["eval.path=someone/prompts"], "names no split"),
        ("train", ["drafter=null"], "drafter is a group"),
        ("train", ["data.encoding=hex"], "data.encoding is 'hex'"),
        ("eval", [], "Set draft"),
        ("eval", [DRAFT, "drafter.proposals=5"], "as it is, with 3"),
        ("eval", [DRAFT, "decode.top_p=0"], "decode.top_p is 0"),
        ("eval", [DRAFT, "decode.confidence_threshold=0.5"], "no confidence head"),
        ("eval", [DRAFT, "decode.json_schema=none.json"], "there is no file none.json"),
        ("eval", [DRAFT, f"decode.json_schema={tiny.TARGET / 'chat_template.jinja'}"], "is not valid"),
        ("eval", [DRAFT, "decode.regex=(w1"], "The regex '(w1' is not valid"),
        ("train", ["output_dir=~nouser/x"], "There is no such user"),
        ("train", ["data.path=[~nouser/x]"], "There is no such user"),
        ("train", ["wandb.name=\udc80"], "wandb.name holds a character that is not valid text"),
        ("train", ["drafter.kind=[a]"], "drafter.kind is ['a']"),
        ("train", ["drafter.num_attention_heads=0"], "drafter.num_attention_heads is 0"),
        ("train", ["train.epochs=1e308"], "train.epochs is 1e+308"),
        ("train", [f"data.limit={10**30}"], "data.limit is 1000"),
        ("train", ["wandb.mode=offline", "wandb.project=a/b"], "Put a team's name in wandb.entity"),
        ("train", ["train=3"], "it is a section"),
        ("train", ["+sed=3"], "Did you mean seed?"),
        ("train", ["--no-such-flag"], "The command line cannot be read"),
        ("train", ["--config-dir=/no/folder"], "/no/folder"),
        ("train", ["train.steps=1,2"], "Ambiguous value"),
        ("train", ["seed=${nothing}"], "nothing"),
        ("export", [], "Set checkpoint"),
        ("export", ["checkpoint=/no/run"], "there is none in /no/run"),
    ],
)
def test_the_message_names_the_mistake(command, overrides, message, chats, tmp_path):
    with pytest.raises(UserError) as error:
        runs.job(command, tmp_path, chats, *overrides)
    assert message in str(error.value)


def test_the_command_line_prints_one_line_and_no_traceback(chats, tmp_path):
    result = subprocess.run(runs.command_line("train", tmp_path, chats, "sed=1"), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "There is no setting sed. Did you mean seed?\n")


def test_the_users_text_is_not_read_as_hydras_grammar():
    settings = runs.settings(
        *['decode.regex="[a-z]+"', "data.path=[a b.jsonl, données/*.csv,'c,d']", "output_dir=it's (1)"]
    )
    assert (settings.decode.regex, settings.output_dir) == ('"[a-z]+"', "it's (1)")
    assert settings.data.path == ["a b.jsonl", "données/*.csv", "c,d"]

"""Long prompts and sessions: only the rows that are needed travel, a session is computed once, and nothing changes."""

import numpy as np
import pytest
from torch.testing import assert_close

from actors.stream import Stream
from actors.trainer_group import TrainerGroup
from pipeline.data.sampling import sampler
from pipeline.drafters.config import DrafterConfig
from tests import runs, tiny
from tests.jobs.test_train import options, train_plainly
from tests.traffic import logged, said

WINDOW = "drafter.sliding_window=5"


def talk(turns, seed, prompt_words=9):
    random = np.random.default_rng(seed)
    sizes = [("user", prompt_words), ("assistant", 5)] * turns
    return [said(role, tiny.words(random, size)) for role, size in sizes]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Ten samples: a logged session, a whole chat, lone replies, and tokens with gaps above and below the window."""
    mask = [0] * 9 + [1] * 4 + [0] * 2 + [1] * 3 + [0] * 11 + [1] * 4 + [0] * 3
    tokens = {"input_ids": list(range(len(mask))), "loss_mask": mask}
    records = [*logged(talk(4, 0)), *({"messages": talk(turns, seed)} for seed, turns in enumerate((3, 1, 1), 1))]
    return tiny.write_lines(tmp_path_factory.mktemp("data") / "mixed.jsonl", [*records, tokens])


def two_cached_epochs(folder, data, *more):
    cache = ("cache.budget_gb=1", f"cache.dir={folder / 'features'}")
    arguments = (folder / "run", data, WINDOW, "train.steps=4", *cache, *more)
    runs.job("train", *arguments)
    losses, weights = train_plainly(runs.arguments("train", *arguments))
    assert_close(runs.metrics(folder / "run", "loss", "gradient_norm"), losses, atol=1e-4, rtol=1e-4)
    assert_close(runs.final_weights(folder / "run"), weights, atol=1e-4, rtol=0)
    return folder / "run"


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_cropped_sessions_train_as_whole_samples_do_over_two_cached_epochs(kind, cluster, mixed, tmp_path):
    causality = ["drafter.is_causal=false"] * (kind == "dflash2")
    folder = two_cached_epochs(tmp_path, mixed, *options(kind), *causality, "cluster.window=1")
    assert runs.metrics(folder, "cached_share") == [[0], [0], [1], [1]]
    assert runs.metrics(folder, "target_tokens")[2:] == [[0], [0]]
    assert all(2 * shipped < tokens for shipped, tokens in runs.metrics(folder, "shipped_tokens", "tokens"))


def test_a_crop_that_is_one_row_short_is_noticed(cluster, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr(DrafterConfig, "reach", property(lambda config: config.sliding_window - 2))
    with pytest.raises(AssertionError, match="not close"):
        two_cached_epochs(tmp_path, mixed)


@pytest.fixture(scope="module")
def session(cluster, tmp_path_factory):
    """A log of 20 turns, trained once with the default batch and full attention."""
    folder = tmp_path_factory.mktemp("session")
    data = tiny.write_lines(folder / "log.jsonl", logged(talk(20, 0, prompt_words=2)))
    given = (data, "train.steps=null", "train.epochs=1", "train.batch_size=4", "train.checkpoint_every=3")
    return runs.job("train", folder / "run", *given), given


def test_a_session_costs_the_target_one_pass_and_trains_as_a_sample_for_each_reply(session, tmp_path):
    folder, (data, *given) = session
    prepared = runs.opened_run(*runs.arguments("train", tmp_path, data, *given)).record.data.prepared[0]
    samples = [prepared[number] for number in range(20)]
    tokens, target_tokens, blocks = np.transpose(runs.metrics(folder, "tokens", "target_tokens", "blocks"))
    assert tokens.sum() == sum(len(ids) for ids, _ in samples) >= 5 * target_tokens.sum()
    assert target_tokens.tolist() == [len(samples[-1][0]), 0, 0, 0, 0]
    assert blocks.tolist() == [4 * min(6, samples[0][1].sum() - 1)] * 5


def test_a_session_is_resumed_in_its_middle_bit_for_bit(session, tmp_path):
    folder, given = session
    resumed = runs.job("train", runs.stopped_copy(folder, tmp_path / "run", last_step=5), *given)
    runs.assert_same_run(resumed, folder)
    (first,), *later = runs.metrics(resumed, "target_tokens")
    assert later == [[0], [0], [first], [0]]


def test_lots_leave_the_store_and_ranks_do_not_matter(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "LOT_ROWS_A_SAMPLE", 30)
    records = [one for seed in range(9) for one in logged(talk(3, seed))] + tiny.chat_records(3)
    given = (tiny.write_lines(tmp_path / "log.jsonl", records), "train.row_tokens=60")
    held = []
    apply = TrainerGroup.apply
    start = Stream.__enter__

    def watch(stream):
        def apply_and_count(trainers, rate):
            results = apply(trainers, rate)
            held.append((sum(one.rows for one in stream._in_store()), stream._window.rows))
            return results

        monkeypatch.setattr(TrainerGroup, "apply", apply_and_count)
        return start(stream)

    monkeypatch.setattr(Stream, "__enter__", watch)
    more = ("train.steps=12", "cluster.trainers=2", "cluster.capturers=2", "cluster.window=2")
    folder = runs.job("train", tmp_path / "run", *given, *more)
    losses, _ = train_plainly(runs.arguments("train", folder, *given, *more))
    assert_close(runs.metrics(folder, "loss", "gradient_norm"), losses, atol=1e-4, rtol=1e-4)
    assert all(rows <= room < sum(row[0] for row in runs.metrics(folder, "target_tokens")) / 2 for rows, room in held)


def test_with_a_window_ten_times_the_prompt_costs_the_store_and_the_cache_nothing(cluster, tmp_path):
    costs = []
    for words in (20, 200):
        folder = tmp_path / str(words)
        data = tiny.write_lines(tmp_path / f"{words}.jsonl", [talk(1, seed, words) for seed in range(5)])
        scored = ("train.steps=2", "eval.every=1", "eval.prompts=1", "decode.timed_prompts=0", "eval.against=[]")
        run = runs.job("train", folder, data, WINDOW, *scored, "cache.budget_gb=1", f"cache.dir={folder / 'features'}")
        cached = sum(file.stat().st_size for file in (folder / "features").glob("*.states"))
        costs.append([runs.metrics(run, "shipped_tokens")[0][0], cached])
        score = tiny.read_lines(run / "eval" / "history.jsonl")[-1]
        assert score["accept_length"] == pytest.approx(runs.summary(run)["accept_length"])  # as decoding gives
    assert costs[1][0] == costs[0][0]
    assert costs[1][1] < 2 * costs[0][1]  # the scored answers differ in length

"""Drafters in our own format and in other projects', and warm starts from them."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pipeline.drafters.registry import build_drafter
from pipeline.errors import UserError
from pipeline.serving.folder import read_drafter, write_drafter
from pipeline.training.initialisation import Initialisation
from tests import runs, tiny

ANGELSPEC = {
    "fc.weight": "context_proj.weight",
    "hidden_norm.weight": "context_norm.weight",
    "norm.weight": "final_norm.weight",
}


def variant(folder, name, changes=(), rename=lambda key: key, extra=()):
    """A golden drafter, rewritten. A change to None removes the key."""
    source = tiny.GOLDEN / "drafts" / name
    config = {**json.loads((source / "config.json").read_text()), **dict(changes)}
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    weights = {rename(key): value for key, value in load_file(source / "model.safetensors").items()}
    save_file(
        {key: value for key, value in {**weights, **dict(extra)}.items() if value is not None},
        folder / "model.safetensors",
    )
    return str(folder)


def assert_same(drafter, name, **changes):
    golden = tiny.golden_drafter(name)
    assert drafter.config == replace(golden.config, **changes)
    assert_close(drafter.state_dict(), golden.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", tiny.GOLDEN_DRAFTS)
def test_an_export_has_the_authors_weight_names_and_reads_back(name, tmp_path):
    write_drafter(tmp_path, tiny.golden_drafter(name), torch.float32)
    theirs = load_file(tiny.GOLDEN / "drafts" / name / "model.safetensors").keys()
    assert load_file(tmp_path / "model.safetensors").keys() == theirs - {"embed_tokens.weight", "lm_head.weight"}
    assert_same(read_drafter(str(tmp_path), tiny.spec()), name)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["block_size"], config["num_target_layers"]) == (3 if name == "dfly" else 4, 6)


def test_nested_keys_win_and_weights_may_be_a_prefixed_bin_file(tmp_path):
    nested = {"mask_token_id": 47, "target_layer_ids": [0, 2, 4], "block_size": 4}
    folder = variant(
        tmp_path, "dflash", {"block_size": 9, "mask_token_id": 1, "dflash_config": nested}, "model.{}".format
    )
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").rename(tmp_path / "unused")
    assert_same(read_drafter(folder, tiny.spec()), "dflash")

    torch.save({"norm.weight": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="Weights only load failed"):
        read_drafter(folder, tiny.spec())


def test_angelspecs_folders(tmp_path):
    theirs = {"num_target_layers": 3, "architectures": None}
    folder = variant(
        tmp_path, "dflash", {**theirs, "model_type": "dflash", "block_size": None}, lambda k: ANGELSPEC.get(k, k)
    )
    with pytest.raises(UserError, match=r"Set drafter\.proposals"):
        read_drafter(folder, tiny.spec())
    assert_same(read_drafter(folder, tiny.spec(), proposals=3), "dflash")
    folder = variant(tmp_path, "dspark", {**theirs, "model_type": "dspark"}, lambda key: ANGELSPEC.get(key, key))
    assert_same(read_drafter(folder, tiny.spec()), "dspark", proposals=3, sample_from_anchor=False)


def test_the_old_spelling_of_dfly(tmp_path):
    old = {"architectures": ["DSparkDraftModel"], "model_type": "dspark", "model_arch": "dfly", "markov_rank": 0}
    assert_same(read_drafter(variant(tmp_path, "dfly", old), tiny.spec()), "dfly")
    with pytest.raises(UserError, match=r"no place for: markov_head\.markov_w1\.weight"):
        read_drafter(
            variant(tmp_path, "dfly", old, extra={"markov_head.markov_w1.weight": torch.ones(48, 8)}), tiny.spec()
        )


@pytest.mark.parametrize(
    ("name", "own", "changes"),
    [
        ("dflash-sliding-bidirectional", {"sliding_window_non_causal": True}, {}),
        ("dspark", {"sample_from_anchor": True}, {}),
        ("dspark", {}, {"sample_from_anchor": False, "proposals": 3}),
    ],
)
def test_speculators_folders(name, own, changes, tmp_path):
    variant(tmp_path, name, extra={"verifier_norm.weight": torch.ones(32), "d2t": torch.zeros(48, dtype=torch.long)})
    stored = json.loads((tmp_path / "config.json").read_text())
    layer = {
        key: value
        for key, value in stored.items()
        if key not in ("dflash_config", "is_causal", "target_layer_ids", "architectures")
    }
    config = {
        "speculators_model_type": name.partition("-")[0],
        "transformer_layer_config": layer,
        "block_size": 4,
        **own,
    }
    config |= {"aux_hidden_state_layer_ids": [1, 3, 5], "mask_token_id": 47, "draft_vocab_size": 48}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(read_drafter(str(tmp_path), tiny.spec()), name, **changes)


@pytest.mark.parametrize(
    ("changes", "extra", "message"),
    [
        ({"hidden_size": 64}, {}, "hidden_size is 64 but the target's is 32"),
        ({"vocab_size": 50}, {}, "vocab_size is 50 but the target's is 48"),
        ({"num_target_layers": 12}, {}, "num_target_layers is 12 but the target's is 6"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, {}, "LlamaForCausalLMEagle3, which is not a drafter"),
        ({"markov_head_type": "rnn"}, {}, "markov_head_type is rnn"),
        ({"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping is 30"),
        ({"blockdraft_format": 99}, {}, "newer blockdraft"),
        ({"intermediate_size": 40}, {}, "gate_proj.weight has shape"),
        ({}, {"lm_head.weight": torch.ones(48, 32)}, "lm_head.weight differs from the target's"),
        ({}, {"d2t": torch.ones(48, dtype=torch.long)}, "d2t does not name"),
        ({}, {"final_norm.weight": torch.ones(32)}, "norm.weight twice"),
        ({"model_type": "gemma4"}, {}, "model_type is gemma4"),
        ({"architectures": ["OtherDSparkModel"], "projector_type": "dspark"}, {}, "architecture is OtherDSparkModel"),
        ({"is_causal": False, "causal_head": True}, {}, "is_causal and causal_head disagree"),
        ({"rope_theta": 10.0}, {}, "rope_theta is 10.0, but 50000.0 in rope_parameters"),
        ({"layer_types": ["sliding_attention"] * 2, "use_sliding_window": False}, {}, "use_sliding_window is false"),
        ({}, {"norm.weight": None}, "lacks weights that dspark needs: norm.weight"),
    ],
)
def test_a_mismatch_names_the_field(changes, extra, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_drafter(variant(tmp_path, "dspark", changes, extra=extra), tiny.spec())


def test_weights_depend_on_the_seed_alone():
    def weights(seed):
        return torch.cat([p.flatten() for p in build_drafter(tiny.make_config("dspark"), seed).parameters()])

    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


def test_dfly_starts_with_each_layer_on_the_tap_at_its_depth():
    def nearest(layers):
        return build_drafter(tiny.make_config("dfly", layers=layers)).layer_fusion_weights.tolist()

    assert (nearest(1), nearest(3)[1:]) == ([[0, -2, -4]], [[-2, 0, -2], [-4, -2, 0]])


def warm(name, chats, tmp_path, *overrides):
    arguments = runs.arguments("train", tmp_path, chats, f"train.init_from={tiny.GOLDEN / 'drafts' / name}", *overrides)
    return runs.opened_run(*arguments).initialisation.drafter()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_dflash_folder_starts_any_drafter_with_its_logits_unchanged(kind, chats, tmp_path):
    options = [f"drafter.{name}={value}" for name, value in tiny.SMALL.get(kind, {}).items()]
    drafter = warm(
        "dflash-sliding",
        chats,
        tmp_path,
        f"drafter={kind}",
        *options,
        *["drafter.sample_from_anchor=false"] * (kind == "dspark"),
    )
    row = tiny.random_batch()
    logits = [
        tiny.block_logits(one, row, tiny.random_states(row)[0])
        for one in (drafter, tiny.golden_drafter("dflash-sliding"))
    ]
    assert drafter.config.kind == kind
    assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_a_warm_start_takes_its_kind_and_shape_from_the_folder(chats, tmp_path):
    assert_same(warm("dspark", chats, tmp_path, "drafter.proposals=6"), "dspark", proposals=6)
    with pytest.raises(UserError, match=r"drafter\.taps is \(1, 2, 3\), but train\.init_from"):
        warm("dspark", chats, tmp_path, "drafter.taps=[1,2,3]")
    with pytest.raises(UserError, match="Set drafter=dspark"):
        warm("dspark", chats, tmp_path, "drafter=dfly")


@pytest.mark.parametrize("copied", [True, False])
def test_layers_start_from_the_targets_last_ones_where_the_shapes_agree(copied):
    drafter = Initialisation(
        tiny.make_config(intermediate_size=40), tiny.spec(), 0, copy_target_layers=copied
    ).drafter()
    theirs = load_file(tiny.TARGET / "model.safetensors")
    for layer, source in zip(drafter.layers, (4, 5), strict=True):
        same = {n for n, w in layer.state_dict().items() if torch.equal(w, theirs[f"model.layers.{source}.{n}"])}
        assert same == {name for name in layer.state_dict() if copied and not name.startswith("mlp")}


IDS = {"mask_token_id": 47, "target_layer_ids": [0, 2, 4]}


@pytest.mark.parametrize(
    ("nested", "changes"),
    [
        ({"causal": True}, {"is_causal": True}),
        ({"causal_head": True}, {"is_causal": True}),
        ({"causal_head": False}, {"is_causal": False}),
        (
            {"use_swa": True, "swa_window_size": 5},
            {"layer_types": ("sliding_attention",) * 2, "sliding_window": 5, "is_causal": False},
        ),
    ],
)
def test_other_projects_keys_for_attention_are_honoured(nested, changes, tmp_path):
    folder = variant(tmp_path, "dflash", {"dflash_config": {**IDS, **nested}})
    assert_same(read_drafter(folder, tiny.spec()), "dflash", **changes)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_neox_style", False),
        ("attention_value_scale", 0.5),
        ("attention_sink_bias", True),
        ("model_arch", "dflare"),
        ("projector_type", "domino"),
        ("shift_label", True),
        ("backbone_rotary_base", 5_000_000),
        ("rope_scaling", {"rope_type": "dynamic", "factor": 2}),
    ],
)
def test_a_key_that_changes_the_computation_is_refused_by_name(key, value, tmp_path):
    folder = variant(tmp_path, "dflash", {"dflash_config": {**IDS, key: value}})
    with pytest.raises(UserError, match=f"Its {key.replace('scaling', 'type')} is"):
        read_drafter(folder, tiny.spec())


@pytest.mark.parametrize("section", [None, "dflash_config", "dspark_config", "rope_parameters"])
@pytest.mark.parametrize("value", [2, False])
def test_a_key_that_we_do_not_know_is_named_wherever_it_lies(section, value, tmp_path):
    changes = {"use_cache": True, "unset": None, **IDS}
    changes |= {section: {"new_idea": value}} if section else {"new_idea": value}
    with pytest.raises(UserError, match=rf"Its new_idea is {value}\. We do not know"):
        read_drafter(variant(tmp_path, "dflash", changes), tiny.spec())


def test_keys_that_libraries_leave_are_harmless_but_their_like_may_not_be(tmp_path):
    left = {"torchscript": False, "pruned_heads": {}, "add_cross_attention": False, "top_k": 50, "num_beams": 1}
    left |= {"_commit_hash": "abc", "_from_model_config": True, "unsloth_version": "1", "hidden_dropout": 0.1}
    left |= {"unk_token_id": 1, "image_token_id": 5, "vision_start_token_id": 3}
    assert_same(read_drafter(variant(tmp_path, "dflash", left), tiny.spec()), "dflash")
    for key in ("anchor_token_id", "fusion_version", "add_cross_attention"):
        with pytest.raises(UserError, match=f"Its {key} is 2"):
            read_drafter(variant(tmp_path, "dflash", {**left, key: 2}), tiny.spec())


@pytest.mark.parametrize(
    "name", ["mask_embedding.pt", "head.safetensors", "hf_quant_config.json", "tokens.npy", "head.pkl", "kernel.so"]
)
def test_a_file_that_we_do_not_know_is_named_in_a_folder_and_on_the_hub(name, hub, tmp_path):
    folder = variant(tmp_path, "dflash")
    for harmless in (
        *("README.md", "LICENSE", "LICENSE-2.0", "CITATION.cff", "a.bib", "model.sig", ".gitattributes", "dflash.py"),
        *("optimizer_state_dict.pt", "scaler.pt", "random_states_0.pkl", "rng.pt", "lr_scheduler.pt", "a.toml"),
        *("args.json", "train_config.json", "meta.json", "metadata.json", "configuration.json", "a.tsv", "a.out"),
        *("tokenizer.json", "preprocessor_config.json", "spiece.model", "a.tiktoken", "tekken.json"),
    ):
        (tmp_path / harmless).write_text("{}")
    assert_same(read_drafter(folder, tiny.spec()), "dflash")
    (tmp_path / name).write_text("{}")
    hub.publish("someone/drafter", tmp_path)
    for place in (folder, "someone/drafter"):
        with pytest.raises(UserError, match=f"It holds {name}, which we do not read"):
            read_drafter(place, tiny.spec())
    assert hub.downloaded == ["config.json"]


def test_a_users_file_beside_our_export_matters_only_if_an_engine_might_load_it(tmp_path):
    write_drafter(tmp_path, tiny.golden_drafter("dflash"), torch.float32)
    (tmp_path / "notes.json").write_text("{}")
    assert_same(read_drafter(str(tmp_path), tiny.spec()), "dflash")
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(UserError, match=r"It holds mask_embedding\.pt"):
        read_drafter(str(tmp_path), tiny.spec())


def test_a_dspark_without_a_bias_has_its_anchor_predict_and_survives_an_export(tmp_path):
    deepspec = {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0, "enable_confidence_head": False}
    write_drafter(tmp_path / "out", read_drafter(variant(tmp_path, "dflash", deepspec), tiny.spec()), torch.float32)
    drafter = read_drafter(str(tmp_path / "out"), tiny.spec())
    batch = tiny.random_batch()
    features = tiny.random_states(batch)[0]
    assert (drafter.config.proposals, drafter.config.anchor_predicts) == (4, True)
    # The same rows as DFlash has, and the anchor's before them.
    theirs = tiny.block_logits(tiny.golden_drafter("dflash"), batch, features)
    assert_close(tiny.block_logits(drafter, batch, features)[:, 1:], theirs)


@pytest.mark.parametrize("shifted", [True, False])
def test_modelopts_dspark(shifted, tmp_path):
    def rename(key):
        return key.removeprefix("markov_head.").replace("confidence_head.proj", "confidence_proj")

    nested = {"projector_type": "dspark", "shift_label": shifted, "use_confidence_head": True}
    changes = {"architectures": ["DFlashDraftModel"], "enable_confidence_head": None, "dflash_config": nested}
    drafter = read_drafter(variant(tmp_path, "dspark", changes, rename), tiny.spec())
    assert_same(drafter, "dspark", sample_from_anchor=shifted, proposals=4 if shifted else 3)


@pytest.mark.parametrize(
    ("index", "shard"),
    [
        ("pytorch_model.bin", "pytorch_model-0000{}-of-00002.bin"),
        ("model.safetensors", "model-0000{}-of-00002.safetensors"),
        ("model.safetensors", "part{}.safetensors"),
    ],
)
def test_weights_in_shards(index, shard, tmp_path):
    folder = variant(tmp_path, "dspark")
    weights = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    places = {name: shard.format(1 + number % 2) for number, name in enumerate(weights)}
    for file in set(places.values()):
        save = torch.save if file.endswith(".bin") else save_file
        save({name: weights[name].clone() for name in weights if places[name] == file}, tmp_path / file)
    (tmp_path / f"{index}.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(read_drafter(folder, tiny.spec()), "dspark")
    (tmp_path / shard.format(2)).unlink()
    with pytest.raises(UserError, match=f"It lacks {shard.format(2)}"):
        read_drafter(folder, tiny.spec())


def test_an_export_covers_every_position_of_the_target(tmp_path):
    short = variant(tmp_path, "dflash", {"max_position_embeddings": 32})
    out = runs.job("export", tmp_path / "out", None, f"draft={short}")
    assert json.loads((out / "config.json").read_text())["max_position_embeddings"] == 512


def test_a_warm_start_from_a_runs_folder_covers_every_position_of_the_target(chats, tmp_path):
    (tmp_path / "earlier" / "draft").mkdir(parents=True)
    variant(tmp_path / "earlier" / "draft", "dflash", {"max_position_embeddings": 32})
    drafter = warm(tmp_path / "earlier", chats, tmp_path / "run")
    assert_same(drafter, "dflash", max_position_embeddings=tiny.spec().max_position_embeddings)

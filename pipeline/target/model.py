"""The whole target in Transformers: one pass for capture, and passes on top of a cache for decoding."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.attention.cache import without_cudnn
from pipeline.blocks import Ints, upload
from pipeline.errors import UserError, first_line, require
from pipeline.target.cpu_products import speed_up_products
from pipeline.target.loading import auto_class, can_dequantise, decoder_layers, load_config, residual_of, text_decoder
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import Vocabulary, has_quantised_head, load_vocabulary

MASKED_TOKENS = 2048  # in a pass of a target that needs a mask, which has a row for each and a column for every key


@dataclass(frozen=True)
class Pass:
    features: Tensor  # [B, T, taps, H]
    final_hidden: Tensor  # [B, T, H]
    output: Any  # the decoder's own, with its cache


def check_loadable(target: TargetSpec) -> None:
    """Refuse what the config alone shows that Transformers cannot run."""
    require(
        target.unknown_because is None,
        f"Transformers cannot read the config of {target.path} ({target.unknown_because}). Set target.engine=sglang, "
        "or, if the model ships its own code and you trust it, target.trust_remote_code=true.",
    )
    require(
        can_dequantise(target.quantisation),
        f"{target.path} is quantised with {target.quantisation}, which Transformers cannot load. "
        "Set target.engine=sglang.",
    )


def check_all_loaded(
    target: TargetSpec, report: dict[str, Any], model: nn.Module, decoder: nn.Module, depth: int
) -> None:
    """Refuse a text model that lacks weights, or has left the scales of quantised ones unused."""
    prefix = next(name for name, part in model.named_modules() if part is decoder)
    missing = sorted(name for name in report["missing_keys"] if name.startswith((prefix, "lm_head")))
    require(not missing, f"{target.path} lacks {len(missing)} weights, such as {missing[:2]}. Save the whole model.")
    layers = [f"layers.{layer}." for layer in range(depth)]
    scales = [name for name in report["unexpected_keys"] if "weight_scale" in name and "mtp" not in name]
    unused = sorted(name for name in scales if any(layer in name for layer in layers))
    require(
        not unused,
        f"{target.path} is quantised in a way that Transformers does not apply: it ignores {unused[:1]}. "
        "Set target.engine=sglang.",
    )


def _load(spec: TargetSpec, folder: Path, device: torch.device, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    try:
        model, report = auto_class(load_config(folder, spec.trust_remote_code)).from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            device_map=device if spec.quantisation else None,  # quantised weights are made for their device
        )
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise UserError(
            f"target.path: {spec.path} cannot be loaded ({first_line(error)}). "
            "Check its files, or set target.engine=sglang."
        ) from error
    if not spec.quantisation:
        for parameter in model.parameters():  # on a CPU it would stay mapped, and change if its file were written over
            parameter.data = parameter.data.to(device, copy=True)
        model.to(device)
    return model, report


class TargetModel:
    def __init__(self, spec: TargetSpec, device: torch.device, dtype: torch.dtype) -> None:
        check_loadable(spec)
        self.spec = spec
        self.device = device
        with spec.loading() as folder:
            model, report = _load(spec, folder, device, dtype)
        self._model = model.eval().requires_grad_(False)
        self.decoder = text_decoder(model)
        if not spec.quantisation:
            speed_up_products(self.decoder, frozen=True)
        check_all_loaded(spec, report, model, self.decoder, spec.depth)
        self._layers = decoder_layers(self.decoder, spec.depth)
        self.arguments = set(inspect.signature(self.decoder.forward).parameters)
        if getattr(self.decoder.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA would leave the cap out without a word
        config = self.decoder.config
        has_window = any(getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        has_mask = has_window or config._attn_implementation == "eager"
        # Not every recurrent layer can go on from its state by more than one token. And LongRoPE takes its
        # frequencies from the length so far, so the keys of early pieces would not suit the queries of later ones.
        is_long_rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"
        can_go_on = "past_key_values" in self.arguments and not spec.cache.recurrent_layers and not is_long_rope
        self._runs_in_pieces = has_mask and can_go_on
        head = model.get_output_embeddings()
        if spec.quantisation and has_quantised_head(spec):  # the model's own may hold raw bits
            self.vocabulary = load_vocabulary(spec, device, dtype)
        else:
            self.vocabulary = Vocabulary.of(spec, model.get_input_embeddings().weight, head.weight, head.bias)

    def capture(self, input_ids: Ints, taps: Sequence[int], kept: Ints | None = None) -> tuple[Tensor, Tensor]:
        """Run one unpadded sample, and return features [T, taps, H] and final hidden states [T, H] of `kept` tokens."""
        ids = upload(input_ids, self.device)[None]
        kept = np.arange(len(input_ids)) if kept is None else kept
        if len(input_ids) <= MASKED_TOKENS or not self._runs_in_pieces:
            done = self.run(ids, taps, upload(kept, self.device), use_cache=False)
            return done.features[0], done.final_hidden[0]
        cache = None
        passes = []
        for first in range(0, len(input_ids), MASKED_TOKENS):
            rows = upload(kept[(first <= kept) & (kept < first + MASKED_TOKENS)] - first, self.device)
            done = self.run(ids[:, first : first + MASKED_TOKENS], taps, rows, use_cache=True, past_key_values=cache)
            cache = done.output.past_key_values
            passes.append((done.features[0], done.final_hidden[0]))
        features, final_hidden = map(torch.cat, zip(*passes, strict=True))
        return features, final_hidden

    @torch.no_grad()
    @without_cudnn()
    def own_logits(self, input_ids: Ints) -> Tensor:
        """Return [T, V], by the model's own forward pass."""
        return self._model(input_ids=upload(input_ids, self.device)[None], use_cache=False).logits[0]

    @torch.no_grad()
    @without_cudnn()
    def run(self, input_ids: Tensor, taps: Sequence[int], kept: Tensor | None = None, **options: Any) -> Pass:
        """Run the tokens [B, T], and return the states of those at the indices `kept`, or of all."""
        tapped: list[Tensor] = []
        rows = slice(None) if kept is None else kept

        def keep(layer: nn.Module, inputs: object, output: Any) -> None:
            tapped.append(residual_of(output)[:, rows].clone())  # a later layer may work in place

        with ExitStack() as hooks:
            for tap in taps:
                hooks.enter_context(self._layers[tap].register_forward_hook(keep))
            output = self.decoder(input_ids=input_ids, **options)
        final_hidden = output.last_hidden_state[:, rows].to(self.vocabulary.head.dtype)
        if not tapped:
            return Pass(
                final_hidden.new_empty(*final_hidden.shape[:2], 0, final_hidden.shape[-1]), final_hidden, output
            )
        return Pass(torch.stack(tapped, 2).to(final_hidden.dtype), final_hidden, output)

"""The target's first layers alone, in Transformers on the CPU: the reference for an engine's taps."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeline.blocks import Ints
from pipeline.target.loading import auto_class, decoder_layers, load_config, residual_of, text_decoder
from pipeline.target.model import check_all_loaded, check_loadable
from pipeline.target.spec import TargetSpec


@torch.no_grad()
def first_layer_states(target: TargetSpec, input_ids: Ints, layers: int, dtype: torch.dtype) -> Tensor:
    """Return [layers + 1, T, H]: what enters the first layer, and then each layer's output."""
    decoder, kept = _load_first_layers(target, layers, dtype)
    states: list[Tensor] = []

    def keep_input(layer: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
        states.append(residual_of(inputs or named["hidden_states"]).clone())

    def keep_output(layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        states.append(residual_of(output).clone())

    kept[0].register_forward_pre_hook(keep_input, with_kwargs=True)
    for layer in kept:
        layer.register_forward_hook(keep_output)
    decoder(input_ids=torch.tensor(input_ids)[None], use_cache=False)
    return torch.cat(states)


def _load_first_layers(target: TargetSpec, layers: int, dtype: torch.dtype) -> tuple[Any, nn.ModuleList]:
    check_loadable(target)
    config = load_config(target.folder(), target.trust_remote_code)
    with torch.device("meta"):
        whole: Any = type(auto_class(config).from_config(config, trust_remote_code=target.trust_remote_code))
    kept = []

    # The config keeps its depth, since some families choose a layer's kind by its distance from the last.
    def shortened(model: Any, *arguments: object, **options: object) -> None:
        whole.__init__(model, *arguments, **options)
        kept.append(decoder_layers(text_decoder(model), target.depth))
        del kept[-1][layers:]

    # Transformers finds a model's weight conversions by the name and module of its class.
    short: Any = type(whole.__name__, (whole,), {"__init__": shortened, "__module__": whole.__module__})
    # Only the eager implementation applies an attention cap.
    options = {"dtype": dtype, "attn_implementation": "eager", **_on_a_cpu(target)}
    with target.loading() as folder:
        model, report = short.from_pretrained(folder, output_loading_info=True, **options)
    decoder = text_decoder(model)
    check_all_loaded(target, report, model, decoder, len(kept[-1]))
    return decoder, kept[-1]


def _on_a_cpu(target: TargetSpec) -> dict[str, Any]:
    """Where it sees a GPU, Transformers would keep these formats for kernels that need one."""
    from transformers import FineGrainedFP8Config, Mxfp4Config

    formats = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
    return (
        {"quantization_config": formats[target.quantisation](dequantize=True)} if target.quantisation in formats else {}
    )

"""The target's first layers alone, in Transformers on the CPU: the reference for an engine's taps."""

from typing import Any

import torch
from torch import Tensor, nn

from pipeline.blocks import Ints
from pipeline.target.spec import TargetSpec


@torch.no_grad()
def first_layer_states(target: TargetSpec, input_ids: Ints, layers: int, dtype: torch.dtype) -> Tensor:
    """Return [layers + 1, T, H]: what enters the first layer, and then each layer's output."""
    decoder = _load_first_layers(target, layers, dtype)
    states: list[Tensor] = []

    def keep_input(layer: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
        states.append((inputs[0] if inputs else named["hidden_states"]).clone())

    def keep_output(layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        states.append((output if isinstance(output, Tensor) else output[0]).clone())

    decoder.layers[0].register_forward_pre_hook(keep_input, with_kwargs=True)
    for layer in decoder.layers:
        layer.register_forward_hook(keep_output)
    decoder(input_ids=torch.tensor(input_ids)[None], use_cache=False)
    return torch.cat(states)


def _load_first_layers(target: TargetSpec, layers: int, dtype: torch.dtype) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    trust = target.trust_remote_code
    config = AutoConfig.from_pretrained(target.folder(), trust_remote_code=trust)
    with torch.device("meta"):
        whole: Any = type(AutoModelForCausalLM.from_config(config, trust_remote_code=trust))

    # The config keeps its depth, since some families choose a layer's kind by its distance from the last.
    def shortened(model: Any, *arguments: object, **options: object) -> None:
        whole.__init__(model, *arguments, **options)
        del model.get_decoder().layers[layers:]

    # Transformers finds a model's weight conversions by the name and module of its class.
    short: Any = type(whole.__name__, (whole,), {"__init__": shortened, "__module__": whole.__module__})
    # Only the eager implementation applies an attention cap.
    return short.from_pretrained(target.folder(), dtype=dtype, attn_implementation="eager").get_decoder()

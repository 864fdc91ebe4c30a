"""The target's layers in Transformers on the CPU, a few in memory at a time: the reference for an engine's taps."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipeline.blocks import Ints
from pipeline.errors import UserError, first_line, require
from pipeline.target.loading import auto_class, decoder_layers, load_config, residual_of, text_decoder
from pipeline.target.model import check_all_loaded, check_loadable
from pipeline.target.spec import TargetSpec

LOADED_BYTES = 2**31  # of layers that are loaded together. A larger layer is loaded alone.
LAYER_SHARE = 0.25  # of the free memory, for one layer. Loading it makes copies.


class NoReference(Exception):
    """Transformers cannot run this target here, though a serving engine may. The message says why."""


def room_for_a_layer() -> float:
    return LAYER_SHARE * psutil.virtual_memory().available


@torch.no_grad()
def first_layer_states(
    target: TargetSpec,
    input_ids: Ints,
    layers: int,
    dtype: torch.dtype,
    largest_layer: float = math.inf,
    after_layer: Callable[[], None] = lambda: None,
) -> Tensor:
    """Return [layers + 1, T, H]: what enters the first layer, and then each layer's output.

    It ends early before a layer of more than `largest_layer` bytes.
    """
    states: list[Tensor] = []

    def keep_input(layer: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
        states.append(residual_of(inputs or named["hidden_states"]).clone())

    def keep_output(layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        states.append(residual_of(output).clone())
        after_layer()

    with target.loading() as folder, _as_far_as_it_can(target, folder):
        decoder, kept = _Loader(target, folder, dtype, layers, largest_layer).decoder()
        kept[0].register_forward_pre_hook(keep_input, with_kwargs=True)
        for layer in kept:
            layer.register_forward_hook(keep_output)
        with _WideProducts():
            decoder(input_ids=torch.tensor(input_ids)[None], use_cache=False)
    return torch.cat(states)


@torch.no_grad()
def final_states(target: TargetSpec, input_ids: Ints, dtype: torch.dtype) -> Tensor:
    """Return [B, T, H], which the head reads, for rows [B, T] that are padded at their ends."""
    with target.loading() as folder, _as_far_as_it_can(target, folder):
        decoder, kept = _Loader(target, folder, dtype, target.depth, room_for_a_layer()).decoder()
        require(len(kept) == target.depth, "a layer is too large for the free memory")
        with _WideProducts():
            return decoder(input_ids=torch.tensor(input_ids), use_cache=False).last_hidden_state


@contextmanager
def _as_far_as_it_can(target: TargetSpec, folder: Path) -> Iterator[None]:
    """Raise NoReference for what is known to be beyond Transformers, and let every other error pass."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    is_native = True
    try:
        check_loadable(target)
        # A target's own code, or a quantisation's library, may want a GPU or another version of Transformers.
        kind = type(load_config(folder, target.trust_remote_code))
        is_known = kind in MODEL_FOR_CAUSAL_LM_MAPPING or kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        is_native = is_known and kind.__module__.startswith("transformers.")
        is_native &= target.quantisation is None or bool(_on_a_cpu(target))
        yield
    except UserError as error:
        raise NoReference(str(error).partition(". Set target.engine")[0].rstrip(".")) from error
    except Exception as error:
        if isinstance(error, OSError | MemoryError) or (is_native and not isinstance(error, ImportError)):
            raise
        raise NoReference(first_line(error).rstrip(".")) from error


class _WideProducts(TorchFunctionMode):
    """Multiply in fp32 and round afterwards, as a GPU does. Many CPUs take several times as long in bf16."""

    def __torch_function__(self, function: Any, types: object, arguments: Any = (), named: Any = None) -> Any:
        if function is F.linear and not named and arguments[1].dtype == torch.bfloat16:
            wide: list[Any] = [one if one is None else one.float() for one in arguments]
            return F.linear(*wide).to(arguments[0].dtype)
        return function(*arguments, **(named or {}))


class _Loader:
    def __init__(self, target: TargetSpec, folder: Path, dtype: torch.dtype, layers: int, largest: float) -> None:
        self._target = target
        self._folder = folder
        self._dtype = dtype
        config = load_config(folder, target.trust_remote_code)
        with torch.device("meta"):
            empty = auto_class(config).from_config(config, trust_remote_code=target.trust_remote_code)
        self._whole: Any = type(empty)
        self._empty_layers = decoder_layers(text_decoder(empty), target.depth)
        sizes = [sum(one.numel() for one in layer.parameters()) * dtype.itemsize for layer in self._empty_layers]
        self._count = len(list(takewhile(lambda size: size <= largest, sizes[:layers])))
        if self._count == 0:
            raise UserError("its first layer is too large for the free memory")
        self._together = max(1, LOADED_BYTES // max(sizes))
        self._loaded: dict[int, nn.Module] = {}

    def decoder(self) -> tuple[Any, nn.ModuleList]:
        """Return the decoder and its layers. The later ones have no weights, and load them as they are called."""
        decoder, layers = self._load_from(0)
        for index in range(len(layers), self._count):
            layers.append(self._empty_layers[index])
            layers[index].forward = partial(self._run_layer, index)
        return decoder, layers

    def _run_layer(self, index: int, *arguments: object, **options: object) -> Any:
        if index not in self._loaded:
            self._loaded.clear()
            gc.collect()  # a model has cycles of references
            self._loaded = dict(enumerate(self._load_from(index)[1]))
        return self._loaded[index](*arguments, **options)

    def _load_from(self, first: int) -> tuple[Any, nn.ModuleList]:
        """Load the model with a few layers from `first` on. The earlier ones are placeholders, which keep the names."""
        target = self._target
        whole = self._whole
        stop = min(first + self._together, self._count)
        kept = []

        # The config keeps its depth, since some families choose a layer's kind by its distance from the last.
        def shortened(model: Any, *arguments: object, **options: object) -> None:
            whole.__init__(model, *arguments, **options)
            kept.append(decoder_layers(text_decoder(model), target.depth))
            del kept[-1][stop:]
            for index in range(first):
                kept[-1][index] = nn.Identity()

        # Transformers finds a model's weight conversions by the name and module of its class.
        short: Any = type(whole.__name__, (whole,), {"__init__": shortened, "__module__": whole.__module__})
        # Only the eager implementation applies an attention cap.
        options = {"dtype": self._dtype, "attn_implementation": "eager", **_on_a_cpu(target)}
        model, report = short.from_pretrained(self._folder, output_loading_info=True, **options)
        decoder = text_decoder(model)
        left_out = [f"layers.{index}." for index in range(first)]
        unused = [name for name in report["unexpected_keys"] if not any(layer in name for layer in left_out)]
        check_all_loaded(target, {**report, "unexpected_keys": unused}, model, decoder, stop)
        return decoder, kept.pop()


def _on_a_cpu(target: TargetSpec) -> dict[str, Any]:
    """Return the options that dequantise FP8 and MXFP4, which Transformers would keep if it saw a GPU."""
    from transformers import FineGrainedFP8Config, Mxfp4Config

    formats = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}
    stored = formats.get(str(target.quantisation))
    return {"quantization_config": stored(dequantize=True)} if stored else {}

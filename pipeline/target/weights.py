"""Single tensors out of the target's files, so that a trainer never loads the whole model."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.errors import UserError, first_line
from pipeline.target.spec import TargetSpec

PLAIN_TYPES = ("F64", "F32", "F16", "BF16")
# The tensors of what can be dequantised: 8 bits with scales, by either name, and ModelOpt's NVFP4.
SCALED = ({"weight_scale"}, {"weight_scale_inv"}, {"weight_scale", "weight_scale_2"})


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> Tensor:
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.name).clone()  # or it would change with the file


Module = dict[str, Stored]  # its own tensors, such as weight and bias


def stored_modules(target: TargetSpec) -> dict[str, Module]:
    """List the target's tensors by module, from the files' headers alone. Read them under `target.loading()`."""
    folder = target.files.fetch(target.weight_digests)
    modules: dict[str, Module] = {}
    for file in (folder / name for name in target.weight_digests):
        try:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118
                    header = opened.get_slice(name)
                    module, _, own_name = name.rpartition(".")
                    stored = Stored(file, name, tuple(header.get_shape()), header.get_dtype())
                    modules.setdefault(module, {})[own_name] = stored
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({first_line(error)}). Copy or download it again.") from error
    return modules


def beside_the_weight(names: Collection[str]) -> set[str]:
    """Return those of a module's tensors that say how its weight is quantised."""
    return {name for name in names if name not in ("weight", "bias") and not name.startswith("input_")}


def is_quantised(module: Module) -> bool:
    """A weight is plain if it is stored in floats of 16 bits or more, with no scale or codebook beside it."""
    return bool(beside_the_weight(module)) or "weight" not in module or module["weight"].dtype not in PLAIN_TYPES


def is_scaled(module: Module, width: int) -> bool:
    """Whether `read_matrix` can dequantise it: it has one scale, or one for each row or each whole block."""
    scales = beside_the_weight(module)
    if "weight" not in module or scales not in SCALED:
        return False
    weight = module["weight"]
    grid = module[min(scales)].shape
    is_packed = len(scales) == 2
    types, columns = (("U8",), width // 2) if is_packed else (("F8_E4M3", "I8"), width)
    if weight.dtype not in types or weight.shape[1:] != (columns,) or len(grid) > 2:
        return False
    sides = zip((weight.shape[0], width), grid, strict=False)
    return all(count == 1 or (size % count == 0 and (size // count).bit_count() == 1) for size, count in sides)


def read_matrix(module: Module) -> Tensor:
    """Read a weight that is plain or `is_scaled`."""
    weight = module["weight"].read()
    if not is_quantised(module):
        return weight
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    scale, *overall = (module[name].read() for name in sorted(beside_the_weight(module)))
    if overall:  # it takes int8 for pairs of 4-bit floats
        weight, scale = weight.view(torch.int8), scale.float() * overall[0]
    elif weight.dtype == torch.int8:
        weight = weight.float()
    grid = scale if scale.ndim == 2 else scale.reshape(-1, 1)
    return Fp8Dequantize(None).convert({"weight$": weight, "weight_scale_inv": grid})["weight"]


def layer_weights(modules: dict[str, Module], prefix: str, names: list[str]) -> dict[str, Tensor]:
    """Read those of `names` that the layer at `prefix` has, and has not quantised."""
    found = {}
    for name in names:
        path, _, own_name = name.rpartition(".")
        module = modules.get(f"{prefix}.{path}", {})
        if own_name in module and not is_quantised(module):
            found[name] = module[own_name].read()
    return found

"""Single tensors out of the target's files, so that a trainer never loads the whole model."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.errors import UserError, first_line
from pipeline.target.spec import TargetSpec

PLAIN_TYPES = ("F64", "F32", "F16", "BF16")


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


def is_quantised(module: Module) -> bool:
    """A weight is plain if it is stored in floats of 16 bits or more, with no scale or codebook beside it."""
    has_more = any(not name.startswith("input_") for name in module.keys() - {"weight", "bias"})
    return has_more or "weight" not in module or module["weight"].dtype not in PLAIN_TYPES


def layer_weights(modules: dict[str, Module], prefix: str, names: list[str]) -> dict[str, Tensor]:
    """Read those of `names` that the layer at `prefix` has, and has not quantised."""
    found = {}
    for name in names:
        path, _, own_name = name.rpartition(".")
        module = modules.get(f"{prefix}.{path}", {})
        if own_name in module and not is_quantised(module):
            found[name] = module[own_name].read()
    return found

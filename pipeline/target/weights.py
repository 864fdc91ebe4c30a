"""Single tensors out of the target's files, so that a trainer never loads the whole model."""

import re

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pipeline.errors import UserError, first_line
from pipeline.target.spec import TargetSpec


def weight_files(target: TargetSpec) -> dict[str, str]:
    """Find the file of each tensor, from the headers alone."""
    files = {}
    for file in sorted(target.folder().glob("*.safetensors")):
        try:
            with safe_open(file, "pt") as opened:
                files.update(dict.fromkeys(opened.keys(), str(file)))
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({first_line(error)}). Copy or download it again.") from error
    return files


def read_weight(file: str, name: str) -> Tensor:
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


def layer_weights(target: TargetSpec, layer: int, names: list[str]) -> dict[str, Tensor]:
    """Read those of `names` that the decoder layer has."""
    found = {}
    for stored, file in weight_files(target).items():
        match = re.fullmatch(rf"(?:model\.)?layers\.{layer}\.(.+)", stored)
        if match and match[1] in names:
            found[match[1]] = read_weight(file, stored)
    return found

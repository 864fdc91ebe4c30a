"""How many bits each of a target's matrices has, by what its config says of their names."""

import re
from collections.abc import Iterable
from pathlib import Path

from pipeline.errors import UserError
from pipeline.files import object_in
from pipeline.target.config import QUANTISATION_FILE, TargetConfig, Values

PLAIN = 16
LEFT_OUT = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude", "exclude_modules", "llm_int8_skip_modules")
# Files and Transformers' classes differ in what stands before the layers, and in what they call a layer's experts.
WRAPPERS = re.compile(r"^((model|language_model|backbone|transformer)\.)+")
EXPERTS = re.compile(r"(?<=\d\.)\w+\.experts\b.*")


class Quantisation:
    def __init__(self, config: TargetConfig, folder: Path) -> None:
        file = folder / QUANTISATION_FILE
        beside = object_in(file.read_bytes()).get("quantization") if file.is_file() else None
        own = config.outer.get("quantization_config") or config.text.get("quantization_config")
        self._section: Values = {**(beside or {}), **(own or {})} if config.quantisation else {}
        self._has_fp4_experts = config.text.get("expert_dtype") == "fp4"
        try:
            self._rules = [(_matcher(names), float(bits)) for names, bits in self._names_and_bits()]
        except (re.error, TypeError, ValueError, AttributeError) as error:
            raise UserError(f"target.path: the quantisation in {folder} is damaged ({error}). Mend it.") from error

    def bits(self, module: str) -> float:
        """Return the bits of each weight in a layer's matrix, or in its experts."""
        if self._has_fp4_experts and EXPERTS.search(module):
            return 4
        names = {module, EXPERTS.sub("experts", module)}
        return next((bits for matcher, bits in self._rules if any(map(matcher.search, names))), PLAIN)

    def has_integer_head(self) -> bool:
        """Whether the head is stored in packed integers, as GPTQ's and AWQ's layers are."""
        groups = (self._section.get("config_groups") or {}).values()
        is_integer = any((group.get("weights") or {}).get("type") == "int" for group in groups)
        return self._section.get("lm_head") is True or (is_integer and self.bits("lm_head") < 8)

    def _names_and_bits(self) -> list[tuple[list[str], int]]:
        """Return lists of modules' names, each with its bits. The first list that names a module counts."""
        section = self._section
        left_out = [name for key in LEFT_OUT for name in section.get(key) or ()]
        left_out += [f"re:{name[2:]}" for name in section.get("dynamic") or () if name.startswith("-:")]  # GPTQ's
        by_bits: dict[int, list[str]] = {}
        for name, layer in (section.get("quantized_layers") or {}).items():
            by_bits.setdefault(_bits_in(layer.get("quant_algo")), []).append(name)
        rules = [(left_out, PLAIN), *((names, bits) for bits, names in sorted(by_bits.items(), reverse=True))]
        for group in () if by_bits else (section.get("config_groups") or {}).values():
            rules.append((group.get("targets") or ["Linear"], (group.get("weights") or {}).get("num_bits") or PLAIN))
        flags = [key for key in ("load_in_4bit", "load_in_8bit") if section.get(key)]
        rest = section.get("bits") or _bits_in([section.get("quant_method"), section.get("quant_algo"), *flags])
        is_listed = len(rules) > 1 and section.get("quant_method") != "fp8"
        return [*rules, (["Linear"], PLAIN if is_listed else rest)]


def _bits_in(method: object) -> int:
    """A method that does not say its width counts as unquantised, which errs on the safe side."""
    text = str(method).lower()
    return 4 if re.search("fp4|w4|int4|4bit|awq", text) else 8 if "8" in text else PLAIN


def _matcher(names: Iterable[str]) -> re.Pattern[str]:
    """A name is a class, a regular expression after `re:`, or some whole words of a module's path, with `*` for any."""
    patterns = set()
    for name in names:
        if name.startswith("re:"):
            patterns.add(f"^(?:{name[3:]})")
        else:
            short = "*" if name == "Linear" else EXPERTS.sub("experts", WRAPPERS.sub("", name))
            patterns.add(rf"(?<![^.]){re.escape(short)}(?![^.])".replace(r"\*", ".*"))
    return re.compile("|".join(sorted(patterns)) or "(?!)")

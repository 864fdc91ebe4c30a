"""Ask vLLM whether it can tap a target. Capture and all its block drafters use the switch of EAGLE-3."""

import ast
from functools import cache
from pathlib import Path

from actors.engines.source import Switches, look_up, methods, statements

TABLES = ("_TEXT_GENERATION_MODELS", "_MULTIMODAL_MODELS")


def switches_of(architecture: str) -> Switches:
    return look_up("vllm", architecture, read_switches)


@cache
def classes(root: Path) -> dict[str, tuple[Path, str]]:
    """Return the module and the class that vLLM's registry has for each architecture."""
    models = root / "vllm/model_executor/models"
    found = {}
    for node in statements(models / "registry.py"):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict) and ast.unparse(node.targets[0]) in TABLES:
            for key, entry in zip(node.value.keys, node.value.values, strict=True):
                match key, entry:
                    case ast.Constant(str(name)), ast.Tuple([ast.Constant(str(module)), ast.Constant(str(own))]):
                        found[name] = ((root if module.startswith("vllm.") else models) / module.replace(".", "/"), own)
    return found


def read_switches(root: Path, architecture: str) -> Switches:
    names = methods(root, *classes(root)[architecture]) if architecture in classes(root) else None
    if not names:
        return None
    return {"EAGLE3"} if "set_aux_hidden_state_layers" in names else set()

"""Which of a model's files make up the target."""

from pipeline.errors import require
from pipeline.files import object_in, read_json
from pipeline.hub import TEMPLATES, ModelFiles
from pipeline.target.config import CURE

WEIGHTS = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER = (
    *("tokenizer*.json", "tekken.json", "*.model", "vocab.*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", TEMPLATES),
)
CODE = "*.py"
READ_BY_CODE = ("*.json", "*.txt", "*.tiktoken")


def describing_files(files: ModelFiles) -> list[str]:
    """List all but the weights: the configs, the tokenizer with its templates, and any code that the configs name."""
    configs = files.matching("config.json", "tokenizer_config.json")
    folder = files.fetch(configs)
    has_code = any("auto_map" in object_in((folder / name).read_bytes()) for name in configs)
    if has_code:
        files.fetch(files.matching(*READ_BY_CODE))
    return files.matching("*config.json", *TOKENIZER, *([CODE] if has_code else []))


def weight_files(files: ModelFiles) -> list[str]:
    """List the weights that engines load. A model may hold a second copy, such as `consolidated.safetensors`."""
    present = files.matching("*.safetensors")
    if files.matching(WEIGHT_INDEX):
        index = files.fetch([WEIGHT_INDEX]) / WEIGHT_INDEX
        shards = read_json(index, CURE).get("weight_map")
        named = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
        missing = [name for name in named if name not in present]
        if named and not missing:
            return named
        # Saving a model in one file leaves the index of its former shards behind.
        require(WEIGHTS in present, f"{files.name} lacks {', '.join(missing[:2]) or 'the shards'} of its index. {CURE}")
    require(present, f"{files.name} has no safetensors weights. Save it with save_pretrained().")
    return [WEIGHTS] if WEIGHTS in present else present

"""The engines, by the names that `target.engine` takes."""

from actors.engines.protocol import Engine
from actors.engines.sglang.engine import SGLangEngine
from actors.engines.transformers import TransformersEngine
from actors.engines.vllm.engine import VLLMEngine

ENGINES: dict[str, type[Engine]] = {"transformers": TransformersEngine, "sglang": SGLangEngine, "vllm": VLLMEngine}

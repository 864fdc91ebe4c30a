"""What every drafter's config holds, and its form in a served config.json."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, get_type_hints

from pipeline.attention.rule import AttentionRule
from pipeline.errors import require
from pipeline.target.spec import ROPE_TYPES

FULL = "full_attention"
SLIDING = "sliding_attention"
CAUSAL_BY_TYPE = "blockdraft_causal_by_layer_type"  # in config.json: drafter.is_causal was unset
MOST_PROPOSALS = 4096
# Named alike in our configs, in config.json and in TargetSpec.
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "max_position_embeddings",
)


def _check_rope(rope: dict[str, Any]) -> None:
    kind = rope["rope_type"]
    for name in ("rope_theta", *ROPE_TYPES[kind]):
        is_number = isinstance(rope.get(name), int | float)
        require(is_number and rope[name] > 0, f"drafter.rope_parameters.{name} is {rope.get(name)}. Set it above 0.")


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """Each drafter has one subclass, which adds its own options by `pipeline.options.option`."""

    kind: ClassVar[str]  # the name in `drafter=`
    architecture: ClassVar[str]  # the name in config.json
    scales_embedding: ClassVar[bool] = False  # whether it reads the embedding scaled, where the target scales it
    stores_proposals: ClassVar[bool] = False  # whether `block_size` in config.json leaves a silent anchor out
    needs_plugin: ClassVar[bool] = False  # whether SGLang and vLLM need our model code to serve it
    can_keep_tokens: ClassVar[bool] = False  # whether some engine serves it with a smaller vocabulary
    stored_names: ClassVar[dict[str, str]] = {}  # modules whose weights go by another name in the file

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope_parameters: dict[str, Any]
    target_depth: int
    taps: tuple[int, ...]
    mask_token_id: int
    proposals: int
    layer_types: tuple[str, ...]
    sliding_window: int | None = None
    is_causal: bool | None = None

    def __init_subclass__(cls) -> None:
        """A drafter that names its own `worker` in SGLang has that worker's conventions, unless it states others."""
        own = vars(cls)
        if "worker" in own:
            cls.scales_embedding = own.get("scales_embedding", own["worker"] == "DSPARK")
            cls.stores_proposals = own.get("stores_proposals", own["worker"] == "DSPARK")

    def __post_init__(self) -> None:
        self._check_types()
        for name in (*SIZES, "proposals"):
            require(0 < getattr(self, name) < 2**62, f"drafter.{name} is {getattr(self, name)}. Set it above 0.")
        require(self.proposals <= MOST_PROPOSALS, f"drafter.proposals is {self.proposals}. Set it far lower.")
        _check_rope(self.rope_parameters)
        require(
            self.taps and list(self.taps) == sorted(set(self.taps) & set(range(self.target_depth - 1))),
            f"drafter.taps is {list(self.taps)}. Give distinct, ascending layers from 0 to {self.target_depth - 2}: "
            "engines cannot tap the target's last layer.",
        )
        require(
            0 <= self.mask_token_id < self.vocab_size,
            f"drafter.mask_token_id is {self.mask_token_id}, outside the target's {self.vocab_size} embedding rows. "
            "Choose an existing token, or leave it unset.",
        )
        require(
            self.layer_types and set(self.layer_types) <= {FULL, SLIDING},
            f"drafter.layer_types is {list(self.layer_types)}. Give {FULL} or {SLIDING} for each layer.",
        )
        has_window = self.sliding_window is not None
        require(
            has_window == (SLIDING in self.layer_types) and (self.sliding_window is None or self.sliding_window > 0),
            f"drafter.sliding_window is {self.sliding_window} and drafter.layer_types is {list(self.layer_types)}. "
            "Give a positive window when some layer slides, and none otherwise.",
        )
        require(
            self.num_attention_heads % self.num_key_value_heads == 0,
            "drafter.num_attention_heads must be a multiple of drafter.num_key_value_heads. Change one of them.",
        )
        require(self.head_dim % 2 == 0, f"drafter.head_dim is {self.head_dim}. RoPE needs an even number.")

    def _check_types(self) -> None:
        """Refuse what a damaged config.json may hold, such as text for a number."""
        for name, hint in get_type_hints(type(self)).items():
            if name in vars(self) and hint in (int, bool, int | None, bool | None, float):
                value = getattr(self, name)
                is_right = isinstance(value, int | float if hint is float else hint)
                require(is_right, f"drafter.{name} is {value!r}, which is not of its type. Correct it.")

    @property
    def anchor_predicts(self) -> bool:
        """Whether the anchor's own position makes the first proposal."""
        return False

    @property
    def predicts_confidence(self) -> bool:
        return False

    @property
    def causality(self) -> bool | None:
        """Whether the layers are causal, or None if only some are."""
        kinds = {rule.causal for rule in self.rules}
        return kinds.pop() if len(kinds) == 1 else None

    @property
    def block_size(self) -> int:
        """The positions in a block."""
        return self.proposals if self.anchor_predicts else self.proposals + 1

    @property
    def rules(self) -> list[AttentionRule]:
        return [
            AttentionRule(
                causal=layer == SLIDING if self.is_causal is None else self.is_causal,
                window=self.sliding_window if layer == SLIDING else None,
            )
            for layer in self.layer_types
        ]

    @property
    def reach(self) -> int | None:
        """How many positions before its anchor a block can see, or None for all.

        Depth adds nothing to it, as the context's keys at a position come from that position's taps alone.
        """
        return None if FULL in self.layer_types or self.sliding_window is None else self.sliding_window - 1

    @classmethod
    def own_options(cls) -> list[str]:
        shared = {field.name for field in fields(DrafterConfig)}
        return [field.name for field in fields(cls) if field.name not in shared]

    def served_options(self) -> dict[str, Any]:
        """Return the drafter's own keys. They go at the top level and in `dflash_config`, as readers differ."""
        return {name: getattr(self, name) for name in self.own_options()}

    def to_json(self) -> dict[str, Any]:
        ids = {"target_layer_ids": list(self.taps), "mask_token_id": self.mask_token_id}
        scaling = self.rope_parameters if self.rope_parameters["rope_type"] != "default" else None
        return {
            "architectures": [self.architecture],
            "model_type": "qwen3",
            **{name: getattr(self, name) for name in SIZES},
            "num_hidden_layers": len(self.layer_types),
            "hidden_act": "silu",
            "attention_bias": False,
            "tie_word_embeddings": False,
            "rope_parameters": self.rope_parameters,
            "rope_theta": self.rope_parameters["rope_theta"],
            **({"rope_scaling": scaling} if scaling else {}),
            "layer_types": list(self.layer_types),
            **({"sliding_window": self.sliding_window, "use_sliding_window": True} if self.sliding_window else {}),
            **({} if self.causality is None else {"is_causal": self.causality}),  # engines' defaults differ
            **({CAUSAL_BY_TYPE: True} if self.is_causal is None else {}),
            "block_size": self.proposals if self.stores_proposals else self.block_size,
            "num_target_layers": self.target_depth,
            **ids,
            **self.served_options(),
            "dflash_config": {**ids, **self.served_options()},
        }

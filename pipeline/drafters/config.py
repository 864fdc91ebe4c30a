"""What every drafter's config holds, and its form in a served config.json."""

from dataclasses import dataclass, fields
from typing import Any, ClassVar

from pipeline.attention.rule import AttentionRule
from pipeline.errors import require

FULL, SLIDING = "full_attention", "sliding_attention"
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


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """Each drafter has one direct subclass, which adds its own options with their defaults."""

    kind: ClassVar[str]  # the name in `drafter=`
    architecture: ClassVar[str]  # the name in config.json
    worker: ClassVar[str] = "DFLASH"  # SGLang's speculative algorithm
    needs_plugin: ClassVar[bool] = False  # whether SGLang needs our model package to serve it
    vllm_method: ClassVar[str | None] = None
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

    def __post_init__(self) -> None:
        for name in (*SIZES, "proposals"):
            require(getattr(self, name) > 0, f"drafter.{name} is {getattr(self, name)}. Set it above 0.")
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
        require(
            (self.sliding_window or 0) > 0 if SLIDING in self.layer_types else self.sliding_window is None,
            f"drafter.sliding_window is {self.sliding_window} and drafter.layer_types is {list(self.layer_types)}. "
            "Give a positive window when some layer slides, and none otherwise.",
        )
        require(
            self.num_attention_heads % self.num_key_value_heads == 0,
            "drafter.num_attention_heads must be a multiple of drafter.num_key_value_heads. Change one of them.",
        )
        require(self.head_dim % 2 == 0, f"drafter.head_dim is {self.head_dim}. RoPE needs an even number.")

    @property
    def anchor_predicts(self) -> bool:
        """Whether the anchor's own row makes the first proposal."""
        return False

    @property
    def predicts_confidence(self) -> bool:
        return False

    @property
    def rows(self) -> int:
        return self.proposals + (not self.anchor_predicts)

    @property
    def rules(self) -> list[AttentionRule]:
        return [
            AttentionRule(
                causal=layer == SLIDING if self.is_causal is None else self.is_causal,
                window=self.sliding_window if layer == SLIDING else None,
            )
            for layer in self.layer_types
        ]

    @classmethod
    def own_options(cls) -> list[str]:
        shared = {field.name for field in fields(DrafterConfig)}
        return [field.name for field in fields(cls) if field.name not in shared]

    def served_options(self) -> dict[str, Any]:
        """The drafter's own keys. They are written at the top level and in `dflash_config`, as readers differ."""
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
            **({} if self.is_causal is None else {"is_causal": self.is_causal}),
            "block_size": self.proposals if self.worker == "DSPARK" else self.rows,
            "num_target_layers": self.target_depth,
            **ids,
            **self.served_options(),
            "dflash_config": {**ids, **self.served_options()},
        }

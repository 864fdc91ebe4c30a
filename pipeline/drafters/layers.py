"""A Qwen3 decoder layer whose keys come from a context as well as from its own block."""

from collections.abc import Callable

from torch import Tensor, nn

from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.rotary import Rotation, rotate
from pipeline.drafters.swiglu import SwiGLU

# (query, key, value) of the blocks -> their attention output. The context is already bound.
Mix = Callable[[Tensor, Tensor, Tensor], Tensor]


class Attention(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        width = config.head_dim
        self._heads = (-1, width)
        self.q_proj = nn.Linear(hidden, config.num_attention_heads * width, bias=False)
        self.k_proj = nn.Linear(hidden, config.num_key_value_heads * width, bias=False)
        self.v_proj = nn.Linear(hidden, config.num_key_value_heads * width, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * width, hidden, bias=False)
        self.q_norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.k_norm = nn.RMSNorm(width, config.rms_norm_eps)

    def key_value(self, x: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        """Project [..., H] to [..., kv heads, D] twice, for the context and for blocks alike."""
        key = self.k_norm(self.k_proj(x).unflatten(-1, self._heads))
        return rotate(key, rotation), self.v_proj(x).unflatten(-1, self._heads)

    def forward(self, x: Tensor, rotation: Rotation, mix: Mix) -> Tensor:
        query = rotate(self.q_norm(self.q_proj(x).unflatten(-1, self._heads)), rotation)
        return self.o_proj(mix(query, *self.key_value(x, rotation)).flatten(-2))


class Layer(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config.hidden_size, config.intermediate_size, config.hidden_size)

    def forward(self, x: Tensor, rotation: Rotation, mix: Mix) -> Tensor:
        """Transform the blocks [A, R, H]."""
        x = x + self.self_attn(self.input_layernorm(x), rotation, mix)
        return x + self.mlp(self.post_attention_layernorm(x))

"""The settings as frozen, checked dataclasses. Their defaults are in conf/config.yaml."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config

from pipeline.data.columns import Columns
from pipeline.losses.schedule import Schedule

Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Paths = str | Annotated[list[str], Field(min_length=1)] | None


@dataclass(frozen=True)
class TargetSettings:
    path: str
    engine: Literal["transformers", "sglang"]
    trust_remote_code: bool
    tensor_parallel: Count
    options: dict[str, Any]


@dataclass(frozen=True)
class DataSettings:
    path: Paths
    weights: list[Positive] | None
    config: str | None
    split: str
    limit: Count | None
    encoding: str
    columns: Columns
    template_options: dict[str, Any]
    max_length: Annotated[int, Field(ge=2)]
    max_skipped: Share
    cache_dir: str | None
    workers: Count | None


@dataclass(frozen=True)
class TrainSettings:
    steps: Count | None
    epochs: Positive
    batch_size: Count
    anchors: Count
    learning_rate: Positive
    warmup: Share
    betas: tuple[Beta, Beta]
    weight_decay: NotNegative
    clip: Positive
    row_tokens: Count
    row_blocks: Count
    init_from: str | None
    copy_target_layers: bool
    checkpoint_every: Count
    keep_checkpoints: Count
    max_skipped_in_a_row: Count
    activation_checkpointing: bool
    compile: bool


@dataclass(frozen=True)
class CacheSettings:
    budget_gb: NotNegative
    dir: str | None


@dataclass(frozen=True)
class EvalSettings:
    path: Paths
    prompts: CountOrZero
    every: CountOrZero


@dataclass(frozen=True)
class DecodeSettings:
    max_new_tokens: Count
    temperature: NotNegative
    top_k: CountOrZero
    top_p: Annotated[float, Field(gt=0, le=1)]
    batch_size: Count
    confidence_threshold: Share
    json_schema: str | None
    regex: str | None
    ebnf: str | None
    mask_drafter: bool
    baseline: bool
    timed_prompts: CountOrZero


@dataclass(frozen=True)
class ClusterSettings:
    address: str | None
    device: Literal["auto", "cpu", "cuda"]
    dtype: Literal["float32", "bfloat16"] | None
    trainers: Count
    capturers: Count
    threads: Count | None
    share_gpu: bool | None
    evaluator_gpus: Literal[0, 1]
    trainer_resource: str | None
    capturer_resource: str | None
    window: Count | None
    store_gb: Positive | None
    wait_seconds: Positive
    timeout: Positive
    max_restarts: CountOrZero


@dataclass(frozen=True)
class WandbSettings:
    mode: Literal["offline", "online", "disabled"]
    project: str
    entity: str | None
    name: str | None


@dataclass(frozen=True)
class BenchSettings:
    shape: Literal["auto", "cpu", "gpu", "tiny"]
    parts: list[Literal["head", "attention", "step", "stream"]]
    repeats: Count
    baseline: bool
    tokens: Annotated[int, Field(ge=16)] | None
    anchors: Count | None


STRICT = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


@with_config(STRICT)
@dataclass(frozen=True)
class Settings:
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    output_dir: str | None
    draft: str | None
    checkpoint: str | None
    target: TargetSettings
    drafter: dict[str, Any]  # checked against the chosen drafter's own config
    data: DataSettings
    schedule: Schedule
    train: TrainSettings
    cache: CacheSettings
    eval: EvalSettings
    decode: DecodeSettings
    cluster: ClusterSettings
    wandb: WandbSettings
    bench: BenchSettings

"""Every setting, with its type, default and meaning. `--help` is made from this."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config

from actors.engines.registry import ENGINES, SERVERS
from pipeline.data.reading.columns import Columns
from pipeline.errors import require
from pipeline.hub import looks_like_hub_id
from pipeline.options import MOST_LAYERS, option

if TYPE_CHECKING:
    from pipeline.training.schedule import Schedule

DEMO_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_CORPUS = "demo-corpus"
LOOKUP = "lookup"  # in eval.against, where the others are drafters
LONGEST_SAMPLE = 32768
DEFAULT_SCHEDULE = "lk_then_e2e"
DEFAULT_KIND = "dfly"
DEFAULT_LAYERS = 2
DEFAULT_PROPOSALS = 6
LONGEST_TAG = 64  # W&B's limit
# The keys that name files for a command to read.
INPUTS = (
    *("target.path", "data.path", "eval.path", "draft", "checkpoint", "train.init_from"),
    *("decode.json_schema", "decode.ebnf", "eval.against"),
)
# Other keys whose values are the user's own text, which needs no quotes on a command line.
TEXT = (
    *("output_dir", "data.cache_dir", "cache.dir", "wandb.name", "wandb.group", "target.revision", "data.revision"),
    *("data.columns.messages", "data.columns.prompt", "data.columns.response", "target.served_name"),
)
# The sections that take keys which are not declared here.
OPEN = ("schedule", "drafter", "target.options", "data.template_options")
# The keys and sections that decide what a run computes. It keeps the values that it began with.
DECIDING = (
    *("seed", "drafter", "schedule", "data.weights", "data.config", "data.split", "data.revision", "data.limit"),
    *("data.encoding", "data.columns", "data.template_options", "data.max_length", "data.last_turn_only"),
    *("train.steps", "train.epochs", "train.batch_size", "train.anchors", "train.learning_rate", "train.warmup"),
    *("train.rate_schedule", "train.head_coverage", "train.betas", "train.weight_decay", "train.clip"),
    *("train.copy_target_layers", "train.narrow_correction"),
)
# What `--help` shows without `--all`.
COMMON = (
    *("output_dir", "draft", "checkpoint", "target.path", "target.revision", "target.engine", "target.tensor_parallel"),
    *("drafter.layers", "drafter.proposals", "data.path", "data.limit", "data.columns.prompt", "data.columns.response"),
    *("data.template_options", "data.max_length", "train.steps", "train.epochs", "train.batch_size"),
    *("train.learning_rate", "train.init_from", "eval.path", "eval.against", "decode.max_new_tokens"),
    *("decode.temperature", "decode.concurrency", "export.draft_vocabulary", "export.push_to", "plan"),
    *("cluster.trainers", "cluster.capturers", "wandb.mode", "bench.shape", "bench.parts"),
)


def _one_of(names: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"It should be {' or '.join(names)}")
        return name

    return AfterValidator(check)


def _listed(names: Collection[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _hub_id(name: str) -> str:
    if not looks_like_hub_id(name):
        raise ValueError("It should be a Hub id, as OWNER/NAME")
    return name


def _git_name(given: object) -> str:
    if not isinstance(given, str):
        raise ValueError("It was read as a number, which may have changed it. Put it in quotes")
    name = str(given)
    if not re.fullmatch(r"\w[^\s:?*~^\\]*", name) or ".." in name:
        raise ValueError("It should be a commit, a tag or a branch")
    return name


def _usable_path(path: str) -> str:
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ValueError("There is no such user. Write ~/ for your own home folder") from None
    return path


def _is_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_whole = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return is_whole and text.isprintable() and " " not in text and "@" not in url.path + url.query + url.fragment


def _as_list(given: object) -> object:
    return [given] if isinstance(given, str) else given


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("Give one that Python knows, such as cp1252") from None
    return name


def _usable_temperature(temperature: float) -> float:
    if 0 < temperature < 1e-30:
        raise ValueError("Write 0 for greedy decoding")
    return temperature


Count = Annotated[int, Field(ge=1, lt=2**63)]
CountOrZero = Annotated[int, Field(ge=0, lt=2**63)]
Processes = Annotated[int, Field(ge=1, le=4096)]
Positive = Annotated[float, Field(gt=0, le=1e18)]
NotNegative = Annotated[float, Field(ge=0, le=1e18)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Share = Annotated[float, Field(ge=0, le=1)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Revision = Annotated[str, BeforeValidator(_git_name)]
PathText = Annotated[str, AfterValidator(_usable_path)]
Paths = PathText | Annotated[list[PathText], Field(min_length=1)] | None


@dataclass(frozen=True)
class TargetSettings:
    path: PathText | None = option(
        DEMO_TARGET, "A folder or Hub id. `build` and `train` need it. `eval` and `export` take it from the drafter"
    )
    revision: Revision | None = option(
        None, "The commit, tag or branch of a Hub model. Unset: `main`. A run keeps the commit that it began with"
    )
    engine: Annotated[str, _one_of(ENGINES)] = option("transformers", f"What runs the target: {_listed(ENGINES)}")
    trust_remote_code: bool = option(False, "Run code that ships with the model")
    url: str | None = option(
        None, "A running SGLang or vLLM server that answers for `regenerate` and `build`. Its key: `BLOCKDRAFT_API_KEY`"
    )
    served_name: str | None = option(None, "The target's name at `target.url`. Unset: found among the server's models")
    tensor_parallel: Processes = option(1, "GPUs for each serving engine")
    options: dict[str, Any] = option(
        dict, "Arguments for the serving engine, such as `target.options.chunked_prefill_size=4096`"
    )

    def __post_init__(self) -> None:
        require(
            self.url is None or _is_address(self.url),  # it is not quoted, as a password in it might not be found
            "target.url should be like http://HOST:8000/v1. In a password, write / as %2F, ? as %3F and # as %23.",
        )


@dataclass(frozen=True)
class DrafterSettings:
    """What is unset comes from train.init_from, or else from the target."""

    kind: str | None = option(None, f"Set by `drafter=`. Unset: `{DEFAULT_KIND}`")
    layers: Annotated[int, Field(ge=1, le=MOST_LAYERS)] | None = option(
        None, f"The drafter's layers. Unset: {DEFAULT_LAYERS}"
    )
    proposals: Count | None = option(None, f"Tokens proposed in a round. Unset: {DEFAULT_PROPOSALS}")
    taps: list[int] | None = option(None, "The target's layers that the drafter reads. Unset: up to 5, evenly spaced")
    mask_token_id: int | None = option(None, "The token that fills a block. Unset: one that chats do not use")
    layer_types: list[str] | None = option(None, "`full_attention` or `sliding_attention` for each layer")
    sliding_window: Count | None = option(None, "Makes every layer slide, unless layer types are given")
    is_causal: bool | None = option(None, "Whether a block's positions see only earlier ones. Unset: sliding layers do")
    intermediate_size: Count | None = option(None, "Width of the MLP. Unset: the target's")
    num_attention_heads: Count | None = option(None, "Query heads. Unset: the target's")
    num_key_value_heads: Count | None = option(None, "Key and value heads. Unset: the target's")
    head_dim: Count | None = option(None, "Size of a head. Unset: the target's")
    rms_norm_eps: Positive | None = option(None, "The epsilon of the RMS norms. Unset: the target's")
    max_position_embeddings: Count | None = option(None, "The longest sequence. Unset: the target's")
    rope_parameters: dict[str, Any] | None = option(
        None, "Changes to the target's RoPE, such as `drafter.rope_parameters.rope_theta=1e6`"
    )
    # Users write these beside the others. They are typed in each drafter's own config, and checked against that.
    own_options: dict[str, Any] = field(default_factory=dict)

    def values(self) -> dict[str, Any]:
        shared = asdict(self)
        own = shared.pop("own_options")
        return {**shared, **own}

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.values().items() if value is not None}


def _gather_own_options(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    shared = {entry.name for entry in fields(DrafterSettings)} - {"own_options"}
    own = {name: value for name, value in values.items() if name not in shared}
    return {**{name: values[name] for name in shared & values.keys()}, "own_options": own}


@dataclass(frozen=True)
class DataSettings:
    path: Paths = option(
        None, f"A file, folder, glob, URL or Hub id, or a list. `build` and `train` need it. Unset: `{DEMO_CORPUS}`"
    )
    weights: list[Positive] | None = option(None, "Each source's share of the samples drawn. Unset: by size")
    config: str | None = option(None, "The configuration of a Hub data set")
    split: str = option("train", "The split of a Hub data set, or of a folder that holds several")
    revision: str | None = option(None, "The commit, tag or branch of a Hub data set. Unset: its latest")
    limit: Count | None = option(
        None, "Read only this many records of each source. From the Hub, only those are fetched"
    )
    encoding: Annotated[str, AfterValidator(_known_encoding)] = option(
        "utf-8", "Of text files that are not UTF-16 or UTF-32 and have no byte-order mark"
    )
    columns: Columns = field(default_factory=Columns)
    template_options: dict[str, Any] = option(
        dict, "For the chat template, such as `data.template_options.enable_thinking=false`"
    )
    max_length: Annotated[int, Field(ge=2)] = option(
        LONGEST_SAMPLE, "Longer samples are truncated. The target's own limit, less 8, applies too"
    )
    last_turn_only: bool = option(False, "Answer and train only each record's last reply")
    preview: CountOrZero = option(0, "For `prepare`: write this many samples to `preview.jsonl`")
    max_skipped: Share = option(0.25, "Stop if a larger share of the records is skipped")
    cache_dir: PathText | None = option(None, "For tokenised data. Unset: `~/.cache/blockdraft/prepared`")
    workers: Processes | None = option(None, "Processes that tokenise. Unset: the cores, up to 16")


@dataclass(frozen=True)
class TrainSettings:
    steps: Annotated[int, Field(ge=1, le=10**12)] | None = option(None, "The length of the run. Unset: by the epochs")
    epochs: Annotated[float, Field(gt=0, le=10**9)] = option(3, "Passes over the data, unless steps are given")
    batch_size: Annotated[int, Field(ge=1, le=10**6)] = option(
        4, "Samples in a step, over all ranks. Each reply is one"
    )
    anchors: Count = option(16, "Blocks in a sample, at most")
    learning_rate: Positive = option(1e-3, "The peak learning rate")
    warmup: Share = option(0.04, "The share of the steps in which the rate rises")
    rate_schedule: Literal["stages", "cosine"] = option(
        "stages", "`stages` follows each stage's `rate` and `cooldown`. `cosine` is one decay over the whole run"
    )
    head_coverage: Annotated[float, Field(gt=0, le=1)] | None = option(
        0.995, "For 90% of the steps, the head has only the tokens that make up this share of the answers. `null`: all"
    )
    betas: tuple[Beta, Beta] = option((0.9, 0.95), "AdamW's decay rates for its two moments")
    weight_decay: NotNegative = option(0.0, "AdamW's weight decay")
    clip: Annotated[float, Field(gt=0)] = option(1.0, "The limit on the gradient's norm")
    row_tokens: Count = option(
        2048, "Tokens in a micro-batch, at most, which bounds memory. A longer sample gets one to itself"
    )
    row_blocks: Count = option(
        512, "Blocks in a micro-batch, at most. A step needs as many micro-batches as trainers to keep them busy"
    )
    init_from: PathText | None = option(None, "A drafter to start from: a folder or Hub id")
    copy_target_layers: bool = option(
        True, "Start from the target's last layers, wherever a weight has the same name and shape. Not for Gemma"
    )
    narrow_correction: bool = option(
        True, "Give a new DFly a correction of an eighth of the hidden size, up to 256, unless its width is set"
    )
    accept_changed_data: bool = option(
        False, "Let a run of an earlier blockdraft go on, though its data now gives other tokens"
    )
    checkpoint_every: Count = option(500, "Steps between checkpoints. A run also saves every few minutes")
    keep_checkpoints: Count = option(2, "How many of the latest stay, beside the best")
    max_skipped_in_a_row: Count = option(5, "Steps with numbers that are not finite, before the run stops")
    activation_checkpointing: bool = option(False, "Recompute the layers in the backward pass")
    compile: bool = option(False, "Fuse the drafter's small operations with `torch.compile`")


@dataclass(frozen=True)
class CacheSettings:
    budget_gb: NotNegative = option(0, "Disk for captured states, so that later epochs skip the target. 0 is off")
    dir: PathText | None = option(None, "Where they go. Unset: `~/.cache/blockdraft/features`")


@dataclass(frozen=True)
class EvalSettings:
    path: Paths = option(
        None, "Prompts to measure on, with a Hub id as `id:config:split`. Unset: prompts held out of the data"
    )
    prompts: CountOrZero = option(32, "How many, for each set. At most 5% of the data is held out. 0 measures nothing")
    every: CountOrZero = option(1000, "Steps between scores during training. 0 is off")
    against: Annotated[list[PathText], BeforeValidator(_as_list)] = option(
        lambda: [LOOKUP], "What to compare with: `lookup`, and other drafters' folders or Hub ids. `[]`: nothing"
    )


@dataclass(frozen=True)
class DecodeSettings:
    max_new_tokens: Count = option(128, "The longest answer, in tokens. `regenerate` goes to the sample's end")
    temperature: Annotated[NotNegative, AfterValidator(_usable_temperature)] = option(
        0.0, "The temperature of sampling. 0 is greedy"
    )
    top_k: CountOrZero = option(0, "Sample from this many tokens. 0 is off")
    top_p: Annotated[float, Field(gt=0, le=1)] = option(1.0, "Sample from this much of the probability")
    batch_size: Count = option(32, "Sequences decoded together on each engine")
    confidence_threshold: Share = option(0.0, "DSpark: end a block before a proposal of lower confidence")
    json_schema: PathText | None = option(None, "A file with a JSON schema that the output must follow")
    regex: str | None = option(None, "A regular expression that the output must match")
    ebnf: PathText | None = option(None, "A file with an EBNF grammar that the output must follow")
    mask_drafter: bool = option(False, "Apply the grammar to proposals too")
    every_turn: bool = option(False, "Measure a chat's later unanswered turns too, as `mt_bench` always does")
    baseline: bool = option(True, "Decode without the drafter too, to compare output and speed")
    timed_prompts: CountOrZero | None = option(
        None, "The fewest prompts to time at a load. Unset: 32 on a server, 8 in our decoder. 0 and no loads: no timing"
    )
    concurrency: list[Processes] | None = option(
        None, "The loads to time, as numbers of running requests, such as `[1,8,32]`. Unset: one request at a time"
    )
    rounds: Annotated[int, Field(ge=2, le=1000)] | None = option(
        None, "The turns that each way to decode gets. Unset: 4, or in our decoder one for each prompt that runs alone"
    )

    def __post_init__(self) -> None:
        require(
            self.baseline or not self.concurrency,
            "decode.concurrency compares with plain decoding, and decode.baseline is false. Unset one of them.",
        )

    @property
    def most_requests(self) -> int:
        return max([self.batch_size, *self.timed_loads])

    @property
    def timed_loads(self) -> list[int]:
        return sorted(set(self.concurrency or ([] if self.timed_prompts == 0 else [1])))

    @property
    def needs_own_decoder(self) -> bool:
        return bool(self.confidence_threshold or self.mask_drafter)


@dataclass(frozen=True)
class ExportSettings:
    draft_vocabulary: Count | None = option(
        None, "Propose only this many tokens: those that the answers in the data use most. Unset: all"
    )
    push_to: Annotated[str, AfterValidator(_hub_id)] | None = option(None, "Upload the drafter to this Hub id")
    private: bool = option(True, "Whether a new repository there is private")
    license: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")] | None = option(
        None, "For the uploaded card, as the Hub spells it. Unset: the target's"
    )


@dataclass(frozen=True)
class PlanSettings:
    gpus: Annotated[int, Field(ge=0, le=4096)] | None = option(
        None, "How many GPUs to plan for, and the most that any command takes. Unset: those at hand"
    )
    gpu: Annotated[str, Field(min_length=1)] | None = option(
        None, "`h100`, `h200`, `b200`, `a100`, `l40s`, `rtx4090` or another. Unset: the kind at hand, or else `h100`"
    )
    gpu_gb: Annotated[float, Field(ge=1, le=10**4)] | None = option(
        None, "Each GPU's memory, for a kind that is neither listed nor at hand. Unset: what CUDA reports"
    )
    hours: Annotated[float, Field(gt=0, le=10**5)] | None = option(
        None, "A budget for the whole build, which the plan shares between answering and training"
    )
    serve_with: Annotated[str, _one_of(SERVERS)] = option("sglang", f"The engine that will serve: {_listed(SERVERS)}")


@dataclass(frozen=True)
class RegenerateSettings:
    """A recipe sets these. `decode.max_new_tokens` and `decode.batch_size` on the command line win over a recipe's."""

    max_new_tokens: Count | None = option(None, "The longest answer for training. Unset: `decode.max_new_tokens`")
    batch_size: Count | None = option(None, "Answers written together on each engine. Unset: `decode.batch_size`")
    engines: Processes | None = option(None, "Unset: as many as the free GPUs hold, and at least `cluster.capturers`")
    keep_replies: bool = option(False, "For logs that the target wrote: answer only what has no reply")


@dataclass(frozen=True)
class ClusterSettings:
    address: str | None = option(None, "A Ray cluster. Unset: `RAY_ADDRESS`, or else a private one, as `local` forces")
    device: Literal["auto", "cpu", "cuda"] = option("auto", "`cpu`, `cuda`, or `auto` for GPUs if there are any")
    dtype: Literal["float32", "bfloat16", "auto"] | None = option(
        None, "Unset: `bfloat16` on GPUs, and `float32` on a CPU. `auto` takes `bfloat16` on a CPU that has it too"
    )
    trainers: Processes = option(1, "Actors that train")
    capturers: Processes = option(1, "Actors that run the target, in `eval` and `regenerate` too")
    threads: Processes | None = option(None, "CPU threads for each actor. Unset: the cores, shared out")
    share_gpu: bool | None = option(None, "Put the target and the trainer on one GPU. Unset: if there is only one")
    evaluator_gpus: Literal[0, 1] = option(
        0, "1 scores checkpoints by real decoding, on a GPU of its own. With 0, the trainers score"
    )
    trainer_resource: str | None = option(None, "A custom Ray resource that picks the trainers' nodes")
    capturer_resource: str | None = option(None, "The same for the capturers")
    window: Count | None = option(None, "Micro-batches in flight. Unset: twice the actors")
    store_gb: Annotated[float, Field(gt=0, le=10**6)] | None = option(
        None, "The object store of a private cluster. Unset: Ray's choice"
    )
    wait_seconds: Seconds | None = option(None, "How long to wait for GPUs that other jobs hold. Unset: no limit")
    timeout: Seconds = option(1800, "Seconds without progress after which an actor or `target.url` counts as hung")
    max_restarts: CountOrZero = option(3, "Restarts in a row without progress")


@dataclass(frozen=True)
class WandbSettings:
    mode: Literal["offline", "online", "disabled"] | None = option(
        None, "`offline`, `online` or `disabled`. Unset: `WANDB_MODE`, or `offline`, which uploads nothing"
    )
    project: str | None = option(None, "The project. Unset: `WANDB_PROJECT`, or `blockdraft`")
    entity: str | None = option(None, "The team. Unset: `WANDB_ENTITY`, or your default")
    name: str | None = option(None, "The run's name. Unset: `WANDB_NAME`, or its folder's")
    group: str | None = option(None, "The run's group. Unset: `WANDB_RUN_GROUP`, or one for all the runs of a sweep")
    tags: list[Annotated[str, Field(min_length=1, max_length=LONGEST_TAG)]] | None = option(
        None, "The run's tags. Unset: `WANDB_TAGS`. A sweep adds the values that it varies"
    )

    def __post_init__(self) -> None:
        require(
            self.mode == "disabled" or re.fullmatch(r"[^/\\#?%:]{0,128}", self.project or ""),
            f"wandb.project is {self.project!r}. W&B takes up to 128 characters, without / \\ # ? % or a colon. "
            "Put a team's name in wandb.entity.",
        )


@dataclass(frozen=True)
class ReportSettings:
    prompts: bool = option(True, "Show sample prompts and their answers in the report. W&B's copy never has them")


@dataclass(frozen=True)
class BenchSettings:
    shape: Literal["auto", "cpu", "gpu", "tiny"] = option(
        "auto", "The sizes to time: `cpu`, `gpu`, `tiny`, or `auto` for the device's"
    )
    parts: tuple[Literal["head", "attention", "step", "round", "stream", "capture"], ...] = option(
        ("head", "attention", "step"), "What to time. `round`, `stream` and `capture` can be added"
    )
    repeats: Annotated[int, Field(ge=1, le=10**6)] = option(3, "Timed runs of each part")
    baseline: bool = option(True, "Leave the baseline out where it does not fit in memory")
    tokens: Annotated[int, Field(ge=16, le=10**7)] | None = option(None, "In the micro-batch. Unset: the shape's")
    anchors: Count | None = option(None, "In the micro-batch. Unset: the shape's")


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True))
@dataclass(frozen=True, kw_only=True)
class Settings:
    output_dir: PathText | None = option(None, "Where the command writes. Unset: `outputs/COMMAND`")
    seed: CountOrZero = option(
        0,
        "Of the first weights, the order of samples, the anchors, and our decoder. Engines' sampling is not seeded",
    )
    draft: PathText | None = option(None, "For `eval` and `export`: a drafter's folder or Hub id")
    checkpoint: PathText | None = option(None, "For `export`: a checkpoint's folder, or a run's folder for its latest")
    target: TargetSettings = field(default_factory=TargetSettings)
    drafter: Annotated[DrafterSettings, BeforeValidator(_gather_own_options)] = field(default_factory=DrafterSettings)
    data: DataSettings = field(default_factory=DataSettings)
    schedule: "Schedule"  # its default is a choice of the group, which is a YAML file
    train: TrainSettings = field(default_factory=TrainSettings)
    cache: CacheSettings = field(default_factory=CacheSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    regenerate: RegenerateSettings = field(default_factory=RegenerateSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    plan: PlanSettings = field(default_factory=PlanSettings)
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    wandb: WandbSettings = field(default_factory=WandbSettings)
    report: ReportSettings = field(default_factory=ReportSettings)
    bench: BenchSettings = field(default_factory=BenchSettings)

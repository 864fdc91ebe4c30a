"""Every setting, with its type, default and meaning. `--help` is made from this."""

import re
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, with_config

from actors.engines.registry import ENGINES, GGUF_SERVER, SERVERS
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
    *("decode.json_schema", "decode.ebnf", "eval.against", "target.gguf"),
)
# Other keys whose values are the user's own text, which needs no quotes on a command line.
TEXT = (
    *("output_dir", "data.cache_dir", "cache.dir", "wandb.name", "wandb.group", "target.revision", "data.revision"),
    *("data.columns.messages", "data.columns.prompt", "data.columns.response", "target.served_name"),
)
# The sections that take keys which are not declared here.
OPEN = ("schedule", "drafter", "target.options", "target.llamacpp_options", "data.template_options")
# The keys and sections that decide what a run computes. It keeps the values that it began with.
DECIDING = (
    *("seed", "drafter", "schedule", "data.weights", "data.config", "data.split", "data.revision", "data.limit"),
    *("data.encoding", "data.columns", "data.template_options", "data.max_length", "data.last_turn_only"),
    *("train.steps", "train.epochs", "train.batch_size", "train.anchors", "train.learning_rate", "train.warmup"),
    *("train.rate_schedule", "train.head_coverage", "train.betas", "train.weight_decay", "train.clip"),
    *("train.copy_target_layers", "train.narrow_correction", "train.quick_start"),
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
        DEMO_TARGET,
        "The model to speed up: a folder or Hub id. `build` and `train` need it. `eval` and `export` take it from "
        "the drafter",
    )
    revision: Revision | None = option(
        None, "The commit, tag or branch of a Hub model. Unset: `main`. A run keeps the commit that it began with"
    )
    engine: Annotated[str, _one_of([*ENGINES, GGUF_SERVER.name])] = option(
        "transformers",
        f"The program that runs the target: {_listed(ENGINES)}. `llamacpp` only measures, in `llama-server`",
    )
    trust_remote_code: bool = option(False, "Allow Python code that comes with the target's files to run")
    url: str | None = option(
        None,
        "A running SGLang or vLLM server that writes the answers for `regenerate` and `build`. Put its API key in "
        "`BLOCKDRAFT_API_KEY`",
    )
    served_name: str | None = option(
        None, "The model name that the server at `target.url` has for the target. Unset: it is found"
    )
    tensor_parallel: Processes = option(1, "How many GPUs each copy of the target is split over, in SGLang or vLLM")
    options: dict[str, Any] = option(
        dict, "Arguments for the serving engine, such as `target.options.chunked_prefill_size=4096`"
    )
    gguf: PathText | None = option(
        None, "For llama.cpp: the target's GGUF file, quantised or not. Unset: a Llama or a Qwen is written in F16"
    )
    llamacpp_options: dict[str, Any] = option(
        dict, "Flags for `llama-server`. With `target.engine=llamacpp`, `target.options` are such too"
    )

    def __post_init__(self) -> None:
        require(
            self.url is None or _is_address(self.url),  # it is not quoted, as a password in it might not be found
            "target.url should be like http://HOST:8000/v1. In a password, write / as %2F, ? as %3F and # as %23.",
        )


@dataclass(frozen=True)
class DrafterSettings:
    """What is unset comes from train.init_from, or else from the target."""

    kind: str | None = option(None, f"The drafter's architecture, which `drafter=NAME` sets. Unset: `{DEFAULT_KIND}`")
    layers: Annotated[int, Field(ge=1, le=MOST_LAYERS)] | None = option(
        None, f"How many Transformer layers the drafter has. Unset: {DEFAULT_LAYERS}"
    )
    proposals: Count | None = option(
        None, f"How many tokens the drafter proposes at a time. Unset: {DEFAULT_PROPOSALS}"
    )
    taps: list[int] | None = option(
        None, "The target's layers whose outputs the drafter reads. Unset: up to 5, evenly spaced"
    )
    mask_token_id: int | None = option(
        None, "The placeholder token at the positions that the drafter predicts. Unset: one that chats do not use"
    )
    layer_types: list[str] | None = option(
        None, "`full_attention` or `sliding_attention` for each of the drafter's layers"
    )
    sliding_window: Count | None = option(
        None, "How many tokens a sliding layer sees. All layers slide, unless `drafter.layer_types` is set"
    )
    is_causal: bool | None = option(
        None, "Whether each proposed position sees only those before it. Unset: only in sliding layers"
    )
    intermediate_size: Count | None = option(None, "The width of the drafter's MLPs. Unset: the target's")
    num_attention_heads: Count | None = option(None, "The drafter's query heads. Unset: as many as the target's")
    num_key_value_heads: Count | None = option(
        None, "The drafter's key and value heads. Unset: as many as the target's"
    )
    head_dim: Count | None = option(None, "The size of the drafter's attention heads. Unset: the target's")
    rms_norm_eps: Positive | None = option(None, "The epsilon of the drafter's RMS norms. Unset: the target's")
    max_position_embeddings: Count | None = option(
        None, "The longest sequence that the drafter takes. Unset: the target's"
    )
    rope_parameters: dict[str, Any] | None = option(
        None, "Where the drafter's RoPE differs from the target's, such as `drafter.rope_parameters.rope_theta=1e6`"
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
        None,
        "Your prompts, chats or logs: a file, folder, glob, URL or Hub id, or a list of them. `build` and `train` "
        f"need it. Unset: `{DEMO_CORPUS}`",
    )
    weights: list[Positive] | None = option(
        None, "The share of training that each entry of `data.path` gets. Unset: by its size"
    )
    config: str | None = option(None, "Which configuration of a Hub data set to read")
    split: str = option("train", "Which split to read, of a Hub data set or of a folder that holds several")
    revision: str | None = option(None, "The commit, tag or branch of a Hub data set. Unset: its latest")
    limit: Count | None = option(
        None, "Read at most this many records from each entry of `data.path`. From the Hub, only those are fetched"
    )
    encoding: Annotated[str, AfterValidator(_known_encoding)] = option(
        "utf-8", "The encoding of text files. UTF-16, UTF-32 and a byte-order mark are recognised anyway"
    )
    columns: Columns = field(default_factory=Columns)
    template_options: dict[str, Any] = option(
        dict, "Arguments for the target's chat template, such as `data.template_options.enable_thinking=false`"
    )
    max_length: Annotated[int, Field(ge=2)] = option(
        LONGEST_SAMPLE, "The most tokens in a sample. Longer ones are cut, as are those past the target's limit less 8"
    )
    last_turn_only: bool = option(False, "Answer and train on only the last reply of each record")
    preview: CountOrZero = option(0, "How many tokenised samples `prepare` writes to `preview.jsonl`")
    max_skipped: Share = option(0.25, "Stop if more than this share of the records cannot be used")
    cache_dir: PathText | None = option(None, "Where tokenised data is kept. Unset: `~/.cache/blockdraft/prepared`")
    workers: Processes | None = option(None, "How many processes tokenise the data. Unset: one for each core, up to 16")


@dataclass(frozen=True)
class TrainSettings:
    steps: Annotated[int, Field(ge=1, le=10**12)] | None = option(
        None, "How many optimizer steps to train for. Unset: as many as `train.epochs` takes"
    )
    epochs: Annotated[float, Field(gt=0, le=10**9)] = option(
        3, "How many passes to make over the data, unless `train.steps` is set"
    )
    batch_size: Annotated[int, Field(ge=1, le=10**6)] = option(
        4, "How many replies each step trains on, over all trainers together"
    )
    anchors: Count = option(16, "The most places in a reply at which the drafter is trained to propose, in one step")
    learning_rate: Positive = option(1e-3, "The peak learning rate")
    warmup: Share = option(0.04, "The share of the steps in which the learning rate rises to its peak")
    rate_schedule: Literal["stages", "cosine"] = option(
        "stages",
        "How the learning rate falls: `stages` follows each stage's `rate` and `cooldown`, and `cosine` is one decay "
        "over the run",
    )
    head_coverage: Annotated[float, Field(gt=0, le=1)] | None = option(
        0.995,
        "To save time, the first 90% of the steps predict only the commonest tokens, which make up this share of the "
        "answers. `null`: all tokens",
    )
    betas: tuple[Beta, Beta] = option((0.9, 0.95), "The AdamW optimizer's decay rates for its two moving averages")
    weight_decay: NotNegative = option(0.0, "The AdamW optimizer's weight decay")
    clip: Annotated[float, Field(gt=0)] = option(1.0, "Gradients with a larger norm are scaled down to this one")
    row_tokens: Count = option(
        2048,
        "The most tokens in one forward pass (a micro-batch), which bounds memory. A longer sample gets a pass to "
        "itself",
    )
    row_blocks: Count = option(
        512, "The most blocks of proposals in one forward pass. To keep all trainers busy, a step needs a pass for each"
    )
    init_from: PathText | None = option(None, "A drafter whose weights the training starts from: a folder or Hub id")
    copy_target_layers: bool = option(
        True, "Start a new drafter from the weights of the target's last layers, where they fit. Not for Gemma"
    )
    quick_start: bool = option(
        False,
        "Learn more in a short run: tap the target's upper layers, start from their attention, and give each kind of "
        "weight its own learning rate. Plans for a CPU turn it on",
    )
    narrow_correction: bool = option(
        True,
        "Make a new DFly drafter's correction layer narrow: an eighth of the hidden size, up to 256, unless its "
        "width is set",
    )
    accept_changed_data: bool = option(
        False, "Resume a run from an earlier release, even though its data is now tokenised differently"
    )
    checkpoint_every: Count = option(500, "Steps between checkpoints. A run also saves every few minutes")
    keep_checkpoints: Count = option(2, "How many of the latest checkpoints to keep. The best one is kept too")
    max_skipped_in_a_row: Count = option(5, "Stop once this many steps in a row are skipped for NaN or infinity")
    activation_checkpointing: bool = option(
        False, "Save memory by computing the drafter's layers again in the backward pass"
    )
    compile: bool = option(False, "Fuse the drafter's small operations with `torch.compile`")


@dataclass(frozen=True)
class CacheSettings:
    budget_gb: NotNegative = option(
        0, "Gigabytes of disk for the target's hidden states, so that later epochs need not run it. 0 is off"
    )
    dir: PathText | None = option(
        None, "Where the target's hidden states are cached. Unset: `~/.cache/blockdraft/features`"
    )


@dataclass(frozen=True)
class EvalSettings:
    path: Paths = option(
        None,
        "Prompts to measure the drafter on: files, or a Hub data set as `id:config:split`. Unset: prompts held out "
        "of `data.path`",
    )
    prompts: CountOrZero = option(
        32, "How many prompts of each set to measure on. At most 5% of the data is held out. 0 measures nothing"
    )
    every: CountOrZero = option(1000, "Measure the drafter after every this many steps of training. 0 is off")
    against: Annotated[list[PathText], BeforeValidator(_as_list)] = option(
        lambda: [LOOKUP],
        "What to compare the drafter with: other drafters' folders or Hub ids, and `lookup`, which proposes text "
        "from earlier in the request. `[]`: nothing",
    )


@dataclass(frozen=True)
class DecodeSettings:
    max_new_tokens: Count = option(
        128, "The most tokens in an answer. In `regenerate`, the default is all that `data.max_length` allows"
    )
    temperature: Annotated[NotNegative, AfterValidator(_usable_temperature)] = option(
        0.0, "The sampling temperature. 0 is greedy decoding"
    )
    top_k: CountOrZero = option(0, "Sample only from this many of the likeliest tokens. 0 is off")
    top_p: Annotated[float, Field(gt=0, le=1)] = option(
        1.0, "Sample only from the likeliest tokens that add up to this probability"
    )
    batch_size: Count = option(32, "How many answers each engine writes at once")
    confidence_threshold: Share = option(
        0.0, "For DSpark: stop proposing at the first token in which the drafter has less confidence than this"
    )
    json_schema: PathText | None = option(None, "A file with a JSON schema that the output must follow")
    regex: str | None = option(None, "A regular expression that the output must match")
    ebnf: PathText | None = option(None, "A file with an EBNF grammar that the output must follow")
    mask_drafter: bool = option(False, "Hold the drafter's proposals to the JSON schema, regex or grammar too")
    every_turn: bool = option(
        False, "Measure every unanswered turn of a chat, and not only the first. `mt_bench` always does"
    )
    baseline: bool = option(True, "Also decode without the drafter, to compare the output and the speed")
    timed_prompts: CountOrZero | None = option(
        None,
        "The fewest prompts to time at each concurrency. Unset: 32 on a server, and 8 in blockdraft's own decoder. 0 "
        "times nothing, unless `decode.concurrency` is set",
    )
    concurrency: list[Processes] | None = option(
        None, "The numbers of simultaneous requests at which to measure speed, such as `[1,8,32]`. Unset: one at a time"
    )
    rounds: Annotated[int, Field(ge=2, le=1000)] | None = option(
        None,
        "How often each way to decode is timed, in turn with the others. Unset: 4, or in blockdraft's own decoder "
        "once for each prompt that runs alone",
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
    format: Literal["safetensors", "gguf"] = option(
        "safetensors", "`gguf` adds `draft.gguf` and `target.gguf` for llama.cpp, as `plan.serve_with=llamacpp` does"
    )
    draft_vocabulary: Count | None = option(
        None,
        "Shrink the drafter's vocabulary to this many tokens, the commonest in the data's answers. Unset: all tokens",
    )
    push_to: Annotated[str, AfterValidator(_hub_id)] | None = option(None, "Upload the drafter to this Hub id")
    private: bool = option(True, "Whether a repository that `export.push_to` creates is private")
    license: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")] | None = option(
        None, "The licence on the uploaded model card, as the Hub spells it. Unset: the target's"
    )


@dataclass(frozen=True)
class PlanSettings:
    gpus: Annotated[int, Field(ge=0, le=4096)] | None = option(
        None, "How many GPUs to plan for, and the most that any command takes. Unset: all that are found"
    )
    gpu: Annotated[str, Field(min_length=1)] | None = option(
        None,
        "The kind of GPU to plan for: `h100`, `h200`, `b200`, `a100`, `l40s`, `rtx4090` or another. Unset: the kind "
        "that is found, or else `h100`",
    )
    gpu_gb: Annotated[float, Field(ge=1, le=10**4)] | None = option(
        None, "Each GPU's memory in gigabytes, for a kind that is neither known nor present. Unset: what CUDA reports"
    )
    hours: Annotated[float, Field(gt=0, le=10**5)] | None = option(
        None, "The hours that the whole build may take. The plan shares them between answering prompts and training"
    )
    serve_with: Annotated[str, _one_of(SERVERS)] = option(
        "sglang", f"The engine that you will serve the drafter with: {_listed(SERVERS)}"
    )


@dataclass(frozen=True)
class RegenerateSettings:
    """A recipe sets these. `decode.max_new_tokens` and `decode.batch_size` on the command line win over a recipe's."""

    max_new_tokens: Count | None = option(
        None, "The most tokens in an answer that is written for training. Unset: `decode.max_new_tokens`"
    )
    batch_size: Count | None = option(
        None, "How many answers for training each engine writes at once. Unset: `decode.batch_size`"
    )
    engines: Processes | None = option(
        None,
        "How many copies of the target write answers. Unset: as many as the free GPUs hold, and at least "
        "`cluster.capturers`",
    )
    keep_replies: bool = option(
        False, "Keep the replies in your logs, if the target wrote them, and answer only the prompts that have none"
    )


@dataclass(frozen=True)
class ClusterSettings:
    address: str | None = option(
        None, "The Ray cluster to join, or `local` to start a private one. Unset: `RAY_ADDRESS`, or else `local`"
    )
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "Where to compute: `cpu`, `cuda`, or `auto` for GPUs if there are any"
    )
    dtype: Literal["float32", "bfloat16", "auto"] | None = option(
        None,
        "The precision to compute in. Unset: `bfloat16` on GPUs and `float32` on a CPU. `auto` also takes `bfloat16` "
        "on a CPU that supports it",
    )
    trainers: Processes = option(1, "How many processes train the drafter. On GPUs, each takes one")
    capturers: Processes = option(1, "How many copies of the target run, for training and in `eval` and `regenerate`")
    threads: Processes | None = option(
        None, "CPU threads for each trainer and each copy of the target. Unset: an equal share of the cores"
    )
    share_gpu: bool | None = option(
        None, "Put the target and the trainer on the same GPU. Unset: only if there is just one"
    )
    evaluator_gpus: Literal[0, 1] = option(
        0, "1 gives a GPU to measuring checkpoints by real decoding. With 0, the trainers estimate the score"
    )
    trainer_resource: str | None = option(None, "Run the trainers only on nodes that have this custom Ray resource")
    capturer_resource: str | None = option(None, "Run the target only on nodes that have this custom Ray resource")
    window: Count | None = option(
        None,
        "How many micro-batches may be on their way from the target to the trainers. Unset: twice the trainers and "
        "capturers together",
    )
    store_gb: Annotated[float, Field(gt=0, le=10**6)] | None = option(
        None, "The size of a private cluster's object store, in gigabytes. Unset: Ray chooses"
    )
    wait_seconds: Seconds | None = option(
        None, "How many seconds to wait for GPUs that other jobs hold. Unset: no limit"
    )
    timeout: Seconds = option(
        1800, "Seconds without progress after which a worker, or the server at `target.url`, counts as hung"
    )
    max_restarts: CountOrZero = option(
        3, "How often a failed worker is restarted without progress in between, before the job stops"
    )


@dataclass(frozen=True)
class WandbSettings:
    mode: Literal["offline", "online", "disabled"] | None = option(
        None,
        "How to log to Weights & Biases: `offline`, `online` or `disabled`. Unset: `WANDB_MODE`, or `offline`, which "
        "uploads nothing",
    )
    project: str | None = option(None, "The W&B project. Unset: `WANDB_PROJECT`, or `blockdraft`")
    entity: str | None = option(None, "The W&B team. Unset: `WANDB_ENTITY`, or your default")
    name: str | None = option(None, "The run's name in W&B. Unset: `WANDB_NAME`, or its folder's name")
    group: str | None = option(
        None, "The run's group in W&B. Unset: `WANDB_RUN_GROUP`, or one for all the runs of a sweep"
    )
    tags: list[Annotated[str, Field(min_length=1, max_length=LONGEST_TAG)]] | None = option(
        None, "The run's tags in W&B. Unset: `WANDB_TAGS`. A sweep adds the values that it varies"
    )

    def __post_init__(self) -> None:
        require(
            self.mode == "disabled" or re.fullmatch(r"[^/\\#?%:]{0,128}", self.project or ""),
            f"wandb.project is {self.project!r}. W&B takes up to 128 characters, without / \\ # ? % or a colon. "
            "Put a team's name in wandb.entity.",
        )


@dataclass(frozen=True)
class ReportSettings:
    prompts: bool = option(True, "Show some prompts and answers in `report.html`. The copy in W&B never has them")


@dataclass(frozen=True)
class BenchSettings:
    shape: Literal["auto", "cpu", "gpu", "tiny"] = option(
        "auto", "The size of the problem to time: `cpu`, `gpu`, `tiny`, or `auto` to suit the device"
    )
    parts: tuple[Literal["head", "attention", "step", "round", "stream", "capture"], ...] = option(
        ("head", "attention", "step"), "Which parts of training to time. `round`, `stream` and `capture` can be added"
    )
    repeats: Annotated[int, Field(ge=1, le=10**6)] = option(3, "How often each part is timed")
    baseline: bool = option(True, "Also time a plain dense implementation. Turn it off if that runs out of memory")
    tokens: Annotated[int, Field(ge=16, le=10**7)] | None = option(
        None, "The tokens in the timed micro-batch. Unset: as in `bench.shape`"
    )
    anchors: Count | None = option(None, "The blocks of proposals in the timed micro-batch. Unset: as in `bench.shape`")


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True))
@dataclass(frozen=True, kw_only=True)
class Settings:
    output_dir: PathText | None = option(None, "The folder that the command writes to. Unset: `outputs/COMMAND`")
    seed: CountOrZero = option(
        0,
        "The random seed for the first weights, the order of the data and blockdraft's own decoder. A serving "
        "engine's sampling is not seeded",
    )
    draft: PathText | None = option(None, "The drafter that `eval` measures or `export` converts: a folder or Hub id")
    checkpoint: PathText | None = option(
        None, "The checkpoint that `export` converts: its folder, or a run's folder for its latest"
    )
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

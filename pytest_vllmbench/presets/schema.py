"""What a preset may hold. meanings.toml describes each key."""

import re
import shlex
from math import prod
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ..records.catalog import check_metric
from ..records.raw import Engine
from .expectations import parse_expectations
from .flags import as_text, flatten, merge, to_argv

LAUNCH_KINDS = ("command", "requirements", "image", "url")
# To state one of these means something even at its default value: it is then obeyed, and never left to us.
BINDING = {
    "quality": {"min_recall", "min_pass_rate", "repeats"},
    "workload": {"rounds", "realistic_tokens", "prompts_per_class"},
    "sampling": {"seed"},
}
UNKNOWN = "<unknown>"  # in place of a value that an import could not know
HUB_MOUNT = "~/.cache/huggingface:/root/.cache/huggingface"
Tier = Literal["experimental", "candidate", "validated", "production"]


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _split(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _fraction(value: Any) -> Any:
    return (
        float(value.strip()[:-1]) / 100 if isinstance(value, str) and value.strip().endswith("%") else value
    )


def compiled(pattern: str) -> re.Pattern[str]:
    """A pattern is plain text, or a regular expression after `re:`."""
    return re.compile(pattern[3:] if pattern.startswith("re:") else re.escape(pattern))


def _regex(pattern: str) -> str:
    try:
        compiled(pattern)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


def _http(url: str) -> str:
    if url and "${" not in url:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must look like http://127.0.0.1:8000/v1")
        if parts.username or parts.password:
            raise ValueError("must not hold a password; use client.api_key or client.headers")
    return url


Url = Annotated[str, AfterValidator(_http)]
Texts = Annotated[list[str], BeforeValidator(_listed)]
Words = Annotated[
    list[Annotated[str, BeforeValidator(as_text)]], BeforeValidator(_split), Field(min_length=1)
]
Counts = Annotated[list[PositiveInt], BeforeValidator(_listed)]
Share = Annotated[float, BeforeValidator(_fraction), Field(ge=0, le=1)]
MetricName = Annotated[str, AfterValidator(check_metric)]
TextMap = dict[str, Annotated[str, BeforeValidator(as_text)]]
Patterns = Annotated[list[Annotated[str, AfterValidator(_regex)]], BeforeValidator(_listed)]
OnChange = Annotated[
    Literal["auto", "ties-ok", "fail", "warn", "off"], BeforeValidator(lambda v: "off" if v is False else v)
]
AuditPath = Literal["alone", "short", "batch", "beside", "depth", "cache", "sampled", "sampler", "after"]
Coverage = Literal["sampled", "full", "deep"]
Adjustable = Literal[
    "foreign_traffic", "counts_disagree", "idle_unknown", "cache_hit", "cache_miss", "cache_unknown", "preemption", "short_output",
    "prompt_length", "missed_concurrency", "queued", "client_behind", "noisy", "burst", "throttled", "gpu_shared", "other_rank",
    "busy_host", "gpu_neighbour", "foreign_graph",
]  # fmt: skip


class Section(BaseModel):
    """A part of a preset. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    def __repr__(self) -> str:
        # pytest prints what a failed assert touched, and a section may hold a secret.
        return f"{type(self).__name__}({getattr(self, 'name', '...')})"

    def states(self, key: str) -> bool:
        return key in self.model_fields_set


class Launch(Section):
    """How the server is started, or where it already runs."""

    command: Words | None = None
    requirements: Texts | None = None
    image: str | None = None
    url: Url | None = None
    metrics_urls: Annotated[list[Url], BeforeValidator(_listed)] = []
    nodes: Texts = []
    pass_flags: bool = True
    args: Words | None = None
    python: str | None = None
    extra_index: str | None = None
    exclude: Texts = []
    overrides: Texts = []
    patches: Texts = []
    entrypoint: Words | None = None
    pull: Literal["missing", "always", "never"] = "missing"
    port: PositiveInt = 8000
    gpu_access: Literal["auto", "nvidia", "nvidia-runtime", "cdi", "amd", "intel", "none"] = "auto"
    ipc: str | None = None
    shm_size: Annotated[str, BeforeValidator(as_text)] | None = None
    network: str | None = None
    privileged: bool = False
    user: Annotated[str, BeforeValidator(as_text)] | None = None
    cpuset_cpus: Annotated[str, BeforeValidator(as_text)] | None = None
    volumes: Texts = []
    devices: Texts = []
    group_add: Annotated[list[Annotated[str, BeforeValidator(as_text)]], BeforeValidator(_listed)] = []
    ulimits: dict[str, int] = {}
    mount_caches: bool = True

    @model_validator(mode="after")
    def _one_kind(self) -> "Launch":
        if len(chosen := [kind for kind in LAUNCH_KINDS if getattr(self, kind)]) > 1:
            raise ValueError(f"has both {' and '.join(chosen)}; keep one")
        return self

    @field_validator("metrics_urls")
    @classmethod
    def _each_once(cls, urls: list[str]) -> list[str]:
        roots = [re.sub(r"(/v1)?(/metrics)?/?$", "", url) for url in urls]
        if len(set(roots)) < len(roots):
            raise ValueError("names a server twice, which would double its counters; remove one")
        return urls

    @property
    def kind(self) -> str:
        return next((kind for kind in LAUNCH_KINDS if getattr(self, kind)), "command")


class Timeouts(Section):
    """How long each wait may take, in seconds."""

    boot: PositiveFloat = 3600
    stall: PositiveFloat = 300
    request: PositiveFloat = 1800
    idle: PositiveFloat = 300
    idle_poll: PositiveFloat = 0.1
    lock: PositiveFloat = 14400
    memory: PositiveFloat = 120
    cool: PositiveFloat = 600
    hook: PositiveFloat = 600
    stop: PositiveFloat = 5  # a booting vLLM ignores SIGTERM, and a cancelled job has 10 s


class Sampling(Section):
    """The sampling of every request."""

    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Share = 1
    seed: int | None = 0
    top_k: int | None = None
    min_p: Share | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: PositiveFloat | None = None
    max_tokens: PositiveInt | None = None
    thinking: bool | Literal["default"] = False

    @property
    def fields(self) -> dict[str, Any]:
        """Those that go into a request as they are."""
        return self.model_dump(exclude_none=True, exclude={"max_tokens", "thinking"})

    @property
    def switch(self) -> bool | None:
        return None if self.thinking == "default" else bool(self.thinking)


class Client(Section):
    """How requests are sent."""

    api_key: str | None = None
    headers: TextMap = {}
    extra_body: dict[str, Any] = {}
    ca_file: str | None = None
    processes: PositiveInt | None = None

    @field_validator("extra_body")
    @classmethod
    def _template_options(cls, body: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(body.get("chat_template_kwargs") or {}, dict):
            raise ValueError("chat_template_kwargs must be a map, such as {enable_thinking: true}")
        return body

    @field_validator("headers")
    @classmethod
    def _single_lines(cls, headers: dict[str, str]) -> dict[str, str]:
        for name, value in headers.items():
            if not (re.fullmatch(r"[\w-]+", name) and (name + value).isascii() and value.isprintable()):
                raise ValueError(f"{name!r} must be a plain name with one line of ASCII text")
        return headers


class Workload(Section):
    """The sizes of the timed tests."""

    rounds: PositiveInt = 5
    record_rounds: PositiveInt | None = None
    warmup: NonNegativeInt = 1
    seed: int = 0
    api: Literal["chat", "completions"] = "chat"
    ignore_eos: bool = True
    text: str | None = None
    prompt_tokens: PositiveInt = 2048
    output_tokens: PositiveInt = 128
    depths: Annotated[list[NonNegativeInt], BeforeValidator(_listed)] = [0]
    concurrency: Counts = [1, 4]
    cached_depths: Counts = []
    realistic_tokens: PositiveInt = 256
    prompts_per_class: Annotated[int, Field(ge=1, le=8)] = 2
    coverage: Annotated[list[Coverage], BeforeValidator(_listed)] = ["sampled", "full", "deep"]
    full_streams: PositiveInt | None = None
    deep_tokens: PositiveInt | None = None
    chat_cohorts: Annotated[list[Literal["greedy", "sampled"]], BeforeValidator(_listed)] = []
    prompt_files: Texts = []
    rates: Annotated[list[PositiveFloat], BeforeValidator(_listed)] = []
    arrival: Literal["constant", "poisson", "gamma"] = "poisson"
    burstiness: PositiveFloat = 1
    arrivals: PositiveInt = 64
    traces: Texts = []
    limits: dict[Literal["ttft_ms", "tpot_ms", "e2e_ms"], PositiveFloat] = {}
    search_rates: Annotated[list[PositiveFloat], BeforeValidator(_listed)] = []
    turns: Counts = []
    shared_prefixes: Counts = []
    soak_seconds: Annotated[list[PositiveFloat], BeforeValidator(_listed)] = []

    @property
    def full_rounds(self) -> int:
        """Rounds in a recorded boot, and for a test under suspicion."""
        return max(self.rounds, self.record_rounds or 3 * self.rounds)

    @property
    def brief_tokens(self) -> int:
        """The length of an answer where many steps matter, and a whole answer does not."""
        return self.realistic_tokens if self.states("realistic_tokens") else 128

    def per_class(self, streams: int) -> int:
        """Enough prompts of each class to give each stream its own."""
        return self.prompts_per_class if self.states("prompts_per_class") else min(streams, 8)


class Collapse(Section):
    """When a text counts as a collapsed answer."""

    enabled: bool = True
    short_repeats: Annotated[int, Field(ge=2)] = 8
    long_repeats: Annotated[int, Field(ge=2)] = 4
    allow: Patterns = []
    rescore: bool = True


class Audit(Section):
    """The sizes of the audit, which scores the server's decoded tokens with its own prefill."""

    enabled: bool = True
    paths: Annotated[list[AuditPath], BeforeValidator(_listed)] | None = None
    tokens: Annotated[int, Field(ge=8)] = 48
    batch: PositiveInt | None = None
    depth: Annotated[int, Field(ge=256)] | None = None
    max_kl: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _switch(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool) else value


class Quality(Section):
    """The sizes and limits of the checks on answers."""

    prompts: Texts = []
    output_tokens: PositiveInt = 128
    repeats: Annotated[int, Field(ge=2)] = 3
    needle_lengths: Annotated[list[PositiveInt | Literal["max"]], BeforeValidator(_listed)] = [
        1024,
        8192,
        32768,
    ]
    needle_depths: Annotated[list[Share], BeforeValidator(_listed)] = [0.1, 0.5, 0.9]
    needles: Annotated[int, Field(ge=1, le=6)] = 1
    decoys: Annotated[int, Field(ge=0, le=6)] = 0
    needle_load: NonNegativeInt = 0
    min_recall: Share = 1
    min_pass_rate: Share = 0.9
    canaries: Annotated[list[Literal["copy", "arithmetic", "json"]], BeforeValidator(_listed)] = [
        "copy",
        "arithmetic",
        "json",
    ]
    tools: bool | None = None
    structured: bool = True
    consistency: Annotated[list[Literal["batched", "cached"]], BeforeValidator(_listed)] = [
        "batched",
        "cached",
    ]
    reference: str | None = None
    checks: Texts = []
    judge: str | None = None
    min_agreement: Share = 0.9
    max_logprob_change: PositiveFloat = 0.1
    max_vector_change: PositiveFloat = 0.1
    near_tie: PositiveFloat = 0.3
    min_acceptance: Share = 0.02
    audit: Audit = Field(default_factory=Audit)
    drift: bool = True
    drift_depth: NonNegativeInt | None = None
    score_limit: NonNegativeInt | None = None
    agent: bool = True
    thinking: bool = True
    features: bool = True
    abort: bool | None = None
    collapse: Collapse = Field(default_factory=Collapse)

    @property
    def required_recall(self) -> float:
        """`min_recall` if the preset states it. Otherwise a miss may be all that the model can do."""
        return self.min_recall if self.states("min_recall") else 0.0

    @property
    def required_pass_rate(self) -> float:
        """`min_pass_rate` if the preset states it."""
        return self.min_pass_rate if self.states("min_pass_rate") else 0.0


class Gate(Section):
    """What is compared with the baseline, and how strictly."""

    metrics: Annotated[list[MetricName], BeforeValidator(_listed)] | None = None
    tolerance: Share = 0.03
    tolerances: dict[MetricName, Share] = {}
    directions: dict[MetricName, Literal["higher", "lower"]] = {}
    drift: Share = 0.01
    confirm: bool | None = None
    reference: str | None = None
    outputs: OnChange = "auto"
    max_kl: PositiveFloat | None = None
    validity: dict[Adjustable, Literal["fail", "void", "mark"]] = {}
    waive: Texts = []


class Log(Section):
    """Patterns that the server's log must or must not have."""

    forbid: Patterns = []
    require: Patterns = []


class Hardware(Section):
    """What the preset needs of its GPUs."""

    gpus: NonNegativeInt | None = None
    gpu: str | None = None
    memory_gb: PositiveFloat | None = None
    bandwidth_gbs: PositiveFloat | None = None
    active_weights_gb: PositiveFloat | None = None
    cool_below_c: PositiveFloat | None = None
    max_power_w: PositiveFloat | None = None


class Host(Section):
    """A machine that presets can be placed on."""

    ssh: str | None = None
    python: str = "python3"
    env: TextMap = {}
    hardware: Hardware = Field(default_factory=Hardware)
    notes: str = ""

    @field_validator("ssh")
    @classmethod
    def _has_whole_words(cls, ssh: str | None) -> str | None:
        try:
            shlex.split(ssh or "")
        except ValueError:
            raise ValueError("has a quote that is not closed; write it as the arguments of ssh") from None
        return ssh


class Preset(Section):
    """A server, and how to test it."""

    name: str = ""
    extends: Texts = []
    unsettled: Texts = []
    model: str | None = None
    base_model: str | None = None
    engine: Engine | None = None
    server: dict[str, Any] = {}
    env: TextMap = {}
    launch: Launch = Field(default_factory=Launch)
    before: Texts = []
    after: Texts = []
    timeouts: Timeouts = Field(default_factory=Timeouts)
    client: Client = Field(default_factory=Client)
    sampling: Sampling = Field(default_factory=Sampling)
    workload: Workload = Field(default_factory=Workload)
    quality: Quality = Field(default_factory=Quality)
    gate: Gate = Field(default_factory=Gate)
    expect: TextMap = {}
    log: Log = Field(default_factory=Log)
    hardware: Hardware = Field(default_factory=Hardware)
    host: str | None = None
    requires: dict[str, Texts] = {}
    conflicts: list[list[str]] = []
    aliases: Texts = []
    tier: Tier = "experimental"
    family: str | None = None
    workloads: Texts = []
    notes: str = ""

    @field_validator("expect")
    @classmethod
    def _thresholds(cls, section: dict[str, str]) -> dict[str, str]:
        parse_expectations(section)
        return section

    @field_validator("env")
    @classmethod
    def _variable_names(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[\w.-]+", name) or "\0" in value:
                raise ValueError(f"{name!r} is not a usable variable; write NAME: value")
        return env

    @property
    def program(self) -> list[str]:
        default = ["llama-server"] if self.engine == "llama.cpp" else ["vllm", "serve"]
        return (self.launch.entrypoint if self.launch.image else self.launch.command) or default

    @property
    def arguments(self) -> list[str]:
        """What follows the program, before --host and --port."""
        model = [self.model] if self.model else []
        if not self.launch.pass_flags:
            return self.launch.args or []
        if self.engine == "llama.cpp":
            source = "--model" if (self.model or "").endswith(".gguf") else "--hf-repo"
            return [source, *model, *to_argv({"metrics": True} | self.server)]
        return [*model, *to_argv(self.server)]

    def command_line(self, host: str, port: int) -> list[str]:
        if self.launch.pass_flags:
            return [*self.program, *self.arguments, "--host", host, "--port", str(port)]
        program = (self.launch.entrypoint or []) if self.launch.image else self.program
        return [word.replace("{port}", str(port)) for word in [*program, *self.arguments]]

    @property
    def stated(self) -> dict[str, Any]:
        """What would give this preset again."""
        binding = {name: keys & getattr(self, name).model_fields_set for name, keys in BINDING.items()}
        kept = self.model_dump(
            include={name: keys for name, keys in binding.items() if keys}, exclude_none=True
        )
        return merge(self.model_dump(exclude_defaults=True), kept)

    @property
    def settings(self) -> dict[str, Any]:
        """What affects a run, by dotted key: the preset without its labels."""
        labels = {"name", "extends", "aliases", "tier", "family", "workloads", "notes"}
        return flatten(self.model_dump(exclude_defaults=True, exclude=labels))

    def _count(self, flag: str, default: int = 1) -> int:
        value = self.server.get(flag)
        return value if isinstance(value, int) else default

    @property
    def uses_ray(self) -> bool:
        return "ray" in (
            self.server.get("distributed-executor-backend"),
            self.server.get("data-parallel-backend"),
        )

    @property
    def node_count(self) -> int:
        return max(1, self._count("nnodes", 1 + len(self.launch.nodes)))

    @property
    def may_span_nodes(self) -> bool:
        return self.node_count > 1 or self.uses_ray or "data-parallel-size-local" in self.server

    @property
    def world_size(self) -> int:
        """The GPUs of all its nodes."""
        kinds = ("tensor", "pipeline", "prefill-context", "data")
        return prod(self._count(f"{kind}-parallel-size") for kind in kinds)

    @property
    def gpus_needed(self) -> int:
        """Those of one node."""
        if self.hardware.gpus is not None:
            return self.hardware.gpus
        if self.node_count > 1:
            return max(1, self.world_size // self.node_count)
        ranks = max(1, self._count("data-parallel-size"))
        return self.world_size // ranks * self._count("data-parallel-size-local", ranks)

    @property
    def draft_length(self) -> int:
        config = self.server.get("speculative-config")
        length = (
            config.get("num_speculative_tokens")
            if isinstance(config, dict)
            else self.server.get("spec-tokens")
        )
        return length if isinstance(length, int) else 0

"""A guess at what each call of the bench asks of a server, made without one."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from math import ceil
from typing import Any

from ..presets.schema import Preset
from ..records.results import Cost

SHORT = 50  # tokens of a question
LONG_PROMPTS = 4500  # of the realistic ones together
THOUGHTS = 300
ROWS = 20  # of a file of prompts, which is not read


@dataclass(frozen=True)
class Speeds:
    """Unless a server was asked: those of a 27B model on one GPU."""

    decode: float = 30.0
    prefill: float = 1500.0
    boot: float = 300.0


@dataclass(frozen=True)
class Work:
    """Requests with so many tokens each, and so many at once."""

    requests: int = 0
    prompt: int = SHORT
    output: int = 0
    streams: int = 1
    waiting: float = 0.0  # seconds that no speed shortens
    in_rounds: bool = False

    def __post_init__(self) -> None:
        if not all(isinstance(value, (int, float)) for value in astuple(self)) or self.streams < 1:
            raise TypeError("a size is not known")

    def seconds(self, speeds: Speeds) -> float:
        decoding = ceil(self.requests / self.streams) * self.output / speeds.decode
        return max(self.waiting, self.requests * self.prompt / speeds.prefill + decoding)


class Guesser:
    """Each method stands for the call of that name, and takes its arguments as far as they are known."""

    def __init__(self, preset: Preset) -> None:
        self._preset, self._workload, self._quality = preset, preset.workload, preset.quality
        limit, slots = preset.server.get("max-model-len"), preset.server.get("max-num-seqs")
        self._context = limit if isinstance(limit, int) and limit > 0 else 40_960
        self._slots = slots if isinstance(slots, int) and slots > 0 else 128
        self._answer = 25 + THOUGHTS * (preset.sampling.thinking is not False)

    def _fitting(self, work: Work) -> list[Work]:
        return [work] if work.prompt + work.output <= self._context else []

    def _rows(self, prompts: object, usual: int) -> int:
        return usual if prompts is None else len(prompts) if isinstance(prompts, (list, tuple)) else ROWS

    def throughput(
        self,
        prompt_tokens: int = 0,
        output_tokens: int = 0,
        concurrency: int = 1,
        *,
        depth: int = 0,
        prompts: object = None,
        requests: int = 0,
        **_: Any,
    ) -> list[Work]:
        prompt = SHORT if prompts else depth + (prompt_tokens or self._workload.prompt_tokens)
        count, output = (
            max(concurrency, requests or self._rows(prompts, 1)),
            output_tokens or self._workload.output_tokens,
        )
        return self._fitting(Work(count, prompt, output, min(concurrency, self._slots), in_rounds=True))

    def realistic(
        self, output_tokens: int = 0, concurrency: int = 1, *, prompts: object = None, **_: Any
    ) -> list[Work]:
        count = self._rows(prompts, 6 * max(concurrency, self._workload.prompts_per_class))
        return [
            Work(count, SHORT, output_tokens or self._workload.realistic_tokens, concurrency, in_rounds=True)
        ]

    def decode(
        self, concurrency: int = 1, *, prompts: object = None, output_tokens: int = 0, **_: Any
    ) -> list[Work]:
        count = self._rows(prompts, 6 * self._workload.per_class(concurrency))
        prompt = SHORT + (LONG_PROMPTS // count if count >= 48 else 0)
        return [
            Work(count, prompt, output_tokens or self._workload.brief_tokens, concurrency, in_rounds=True)
        ]

    def acceptance(self, output_tokens: int = 0, *, concurrency: int = 1, **more: Any) -> list[Work]:
        if not (self._preset.draft_length or self._preset.launch.url):
            return []
        if concurrency > 1:
            return self.decode(concurrency, output_tokens=output_tokens, **more)
        return [Work(work.requests, SHORT, work.output) for work in self.realistic(output_tokens, **more)]

    def cover(self, case: str, **_: Any) -> list[Work]:
        workload = self._workload
        streams = {"sampled": 4, "full": workload.full_streams or min(self._slots, 256)}.get(case, 1)
        prompt = workload.deep_tokens or min(32_768, self._context * 7 // 8) if case == "deep" else SHORT
        return [Work(streams, prompt, workload.brief_tokens, streams, in_rounds=True)]

    def chat_c1(self, cohort: str = "", output_tokens: int = 1024, **_: Any) -> list[Work]:
        return [Work(8, SHORT, output_tokens, in_rounds=True)]

    def open_loop(self, rate: float, *, requests: int = 0, **_: Any) -> list[Work]:
        count = requests or self._workload.arrivals
        return [Work(count, SHORT, self._workload.realistic_tokens, self._slots, count / rate, True)]

    def conversations(self, turns: int, concurrency: int = 4, **_: Any) -> list[Work]:
        return [Work(turns * concurrency, SHORT, self._workload.output_tokens, concurrency, in_rounds=True)]

    def shared_prefix(self, prefix_tokens: int, concurrency: int = 4, **_: Any) -> list[Work]:
        count = 2 * concurrency + 1
        return [
            Work(
                count,
                SHORT + prefix_tokens // count,
                self._workload.output_tokens,
                concurrency,
                in_rounds=True,
            )
        ]

    def soak(self, seconds: float, *_: Any, **__: Any) -> list[Work]:
        return [Work(waiting=seconds)]

    def audit(self, paths: object = None, **_: Any) -> list[Work]:
        audit = self._quality.audit
        if paths is not None or not audit.enabled:
            return [Work(2, 2 * SHORT, audit.tokens)] * audit.enabled
        depth = min(self._context, audit.depth or 20_000)
        return [Work(9, 1200, audit.tokens), Work(2, depth, audit.tokens // 2)]

    def outputs(self, prompts: object = None, output_tokens: int = 0, **_: Any) -> list[Work]:
        count = self._rows(prompts, len(self._quality.prompts) or 4)
        return [Work(count * self._quality.repeats, SHORT, output_tokens or self._quality.output_tokens)]

    def drift(self, *_: Any, **__: Any) -> list[Work]:
        return [Work(1, min(self._context, 8192) + 2500, 1)] * self._quality.drift

    def consistency(self, against: str, *_: Any, reuse: bool = False, **__: Any) -> list[Work]:
        count, tokens = len(self._quality.prompts) or 4, self._quality.output_tokens
        if against == "cached":
            return [Work(2 * count, 400, tokens, count if reuse else 1)]
        return [Work(count, SHORT, tokens, count)] + [Work(count, SHORT, tokens)] * (not reuse)

    def needle(self, length: Any, *_: Any, together: bool = False, **__: Any) -> list[Work]:
        asked = length if isinstance(length, (list, tuple)) else [length]
        lengths = [self._context - self._answer if size == "max" else size for size in asked]
        count = 1 if together else len(self._quality.needle_depths) + 1
        return [work for size in lengths for work in self._fitting(Work(count, size, self._answer))]

    def canaries(self, *_: Any, concurrency: int = 1, **__: Any) -> list[Work]:
        return [Work(3 * len(self._quality.canaries), SHORT, self._answer, concurrency)]

    def structured_output(self, *, concurrency: int = 1, **_: Any) -> list[Work]:
        return [Work(3, SHORT, self._answer, concurrency)] * self._quality.structured

    def checks(self, given: object, *_: Any, concurrency: int = 1, **__: Any) -> list[Work]:
        return [Work(self._rows(given, ROWS), SHORT, 4 * self._answer, concurrency)]

    def tool_calls(self, **_: Any) -> list[Work]:
        return [Work(8, 300, self._answer)] * bool(
            self._preset.server.get("tool-call-parser") or self._preset.launch.url
        )

    agent = tool_calls

    def thinking(self, **_: Any) -> list[Work]:
        return [Work(1, SHORT, THOUGHTS)] * bool(self._preset.server.get("reasoning-parser"))

    def features(self, **_: Any) -> list[Work]:
        thoughts = Work(2, SHORT, THOUGHTS * bool(self._preset.server.get("reasoning-parser")))
        return [Work(30, SHORT, 16), thoughts] * self._quality.features

    def boot_log(self, *_: Any, **__: Any) -> list[Work]:
        return []

    record = vectors = pooling = boot_log


def guess(
    preset: Preset,
    call: str,
    args: list[Any],
    keywords: Mapping[str, Any],
    speeds: Speeds,
    rounds: Callable[[float], tuple[float, float]],
) -> Cost | None:
    """`rounds` turns the seconds of one round into the rounds of a gate run, and those that a recording adds."""
    try:
        works: list[Work] = getattr(Guesser(preset), call)(
            *args, **{k: v for k, v in keywords.items() if v is not None}
        )
    except Exception:  # a test may pass any object, and a guess must never end a run
        return None
    seconds = more_seconds = prompt = output = 0.0
    for work in works:
        count, more = rounds(work.seconds(speeds)) if work.in_rounds else (1, 0)
        seconds, more_seconds = (
            seconds + count * work.seconds(speeds),
            more_seconds + more * work.seconds(speeds),
        )
        prompt, output = (
            prompt + count * work.requests * work.prompt,
            output + count * work.requests * work.output,
        )
    return Cost(seconds, round(prompt), round(output), more_seconds)

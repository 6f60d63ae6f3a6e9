"""What a server's log says: boot facts, quiet fallbacks, and why it failed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..presets.schema import compiled
from ..redact import strip_colours

LINE_LIMIT = 2000  # only this much of a line is searched for facts and causes
QUOTE_LIMIT = 300  # three lines of a summary
MOST_FRAME_LINES = 150
WARNING_LIMIT = 160
MOST_WARNINGS = 40
SERVING = "Application startup complete"
_NUMBER = r"(\d{1,12}(?:\.\d{1,12})?)"
_PREFIX = re.compile(
    r"^(\([^()]{1,60} pid=\d+\) ?)*((DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d\- :]{8,22}\[[^\]]{1,80}\] )?"
)

# Most telling first: the last error in a log is usually only a consequence.
_CAUSES = [
    ("device lost", r"DEVICE_LOST|device lost|fallen off the bus|GPU is lost|uncorrectable ECC|GPU Hang"),
    ("illegal memory access", r"illegal memory access|device-side assert|Memory access fault"),
    ("out of memory", r"(CUDA|HIP|XPU|CUDA error:) out of memory|OutOfMemoryError|Free memory on device"
                      r" .* is less than|can't allocate memory|Available memory on node .* less than|OOM-killed"),
    ("KV cache too small", r"To serve at least one request|No available memory for the cache blocks"
                           r"|larger than the maximum number of tokens that can be stored in KV cache"),
    ("bad flag", r"error: (unrecognized arguments|argument |invalid argument|ambiguous option)|Value error, "),
    ("gated model", r"GatedRepoError|gated repo|Access to model .* is restricted"),
    ("model not found", r"RepositoryNotFoundError|RevisionNotFoundError|Invalid repository ID"
                        r"|is not a local folder|failed to load model"),
    ("port in use", r"Address already in use"),
    ("disk full", r"No space left on device"),
    ("NCCL timeout", r"Watchdog caught collective operation timeout|NCCL's watchdog got stuck"),
]  # fmt: skip
_CONSEQUENCE = re.compile(r"Engine core initialization failed|EngineDeadError|root cause|KeyboardInterrupt")
_FRAME = re.compile(r'File "(?P<path>[^"]+)", line (?P<line>\d+), in (?P<function>\S+)')
_NATIVE_FRAME = re.compile(r"frame #\d+: |Exception raised from .* \(most recent call first\)")
_PROCESS = re.compile(r"(\([^()]{1,60} pid=\d+\) ?)*(\[rank\d+\])?")
_TORCH_PREFIX = re.compile(r"^(\[rank\d+\]: *)?(\[[EWF]\d{3,4} [^\]]{1,80}\] )?")
# Each stage of a boot, with the lines that show that it has begun.
_STAGES = [
    ("reading the model's config", r"non-default args|Resolved architecture"),
    ("starting the engine", r"Initializing a V\d LLM engine"),
    ("loading the weights", r"Starting to load model|Loading \w+ checkpoint shards|load_tensors:"),
    ("compiling and sizing the KV cache", r"Model loading took|Dynamo bytecode transform"),
    ("warming up", r"KV cache size: |[Ww]arming up (the )?model"),
    ("capturing graphs", r"Capturing CUDA graph"),
    ("starting the API server", r"init engine \(.*\) took|Waiting for application startup"),
]
_ERROR = re.compile(r"^[\w.]{0,99}(Error|Exception)(: .|$)|died unexpectedly|Segmentation fault|: not found$")
_FALLBACK = re.compile(
    r"[Ff]alling back|setting cudagraph_mode=|does not have native support for FP8|Overriding to"
    r"|using the V1 model runner instead|does not yet support"
)
_WARNING = re.compile(r"\bWARNING [\d\- :]{8,22}\[")
_BACKENDS = [
    re.compile(r"Using (?P<name>.{1,60}?) (?P<purpose>attention|MoE|MLA prefill|all-reduce) backend"),
    re.compile(r"Using (?:default )?backend (?P<name>[\w.]+) for (?P<purpose>vit attention)"),
    re.compile(r"Using (?P<name>[\w.]+|Flash Attention) backend(\.|$| on V1| out of| \(selected)"),
    re.compile(r"(?:Selected|Using) (?P<name>[A-Z][\w.]+) for (?P<purpose>[A-Z]\w+( GEMM)?)\.?$"),
]


def lines_of(log: str) -> list[str]:
    """The log's lines without colours, process names and timestamps."""
    return [_PREFIX.sub("", line[:LINE_LIMIT]).strip() for line in re.split(r"[\r\n]+", strip_colours(log))]


def facts(log: str) -> dict[str, float]:
    text = "\n".join(lines_of(log))

    def numbers(pattern: str) -> list[float]:
        return [float(found.replace(",", "")) for found in re.findall(pattern, text)]

    loads = numbers(rf"Model loading took [\d.]+ GiB (?:memory )?and {_NUMBER} s")
    found = {
        "load_s": loads or numbers(rf"Loading weights took {_NUMBER} s"),
        "capture_s": numbers(rf"Graph capturing finished in {_NUMBER} s"),
        "init_s": numbers(rf"init engine \([^)\n]*\) took {_NUMBER} s"),
        "kv_tokens": numbers(r"KV cache size: (\d[\d,]{0,15}) tokens"),
    }
    result = {name: max(values) for name, values in found.items() if values}  # ranks work side by side
    if compiles := numbers(rf"torch\.compile [a-z/ ]{{0,60}}?(?:takes|took) {_NUMBER} s in total"):
        result["compile_s"] = round(sum(compiles), 2)  # the model, then its drafter
    return result


def compile_cache(log: str) -> str | None:
    if re.search(r"Compiling a graph for", log):
        return "cold"
    return "warm" if re.search(r"Directly load (the compiled graph|AOT compilation)", log) else None


def fallbacks(log: str) -> list[str]:
    return list(dict.fromkeys(line[:400] for line in lines_of(log) if _FALLBACK.search(line)))


def backends(log: str) -> dict[str, str]:
    """Gives the back ends and kernels that vLLM says it has chosen, by what they are for."""
    chosen = defaultdict[str, set[str]](set)
    for line in lines_of(log):
        if choice := next(filter(None, (pattern.match(line) for pattern in _BACKENDS)), None):
            purpose = choice.groupdict().get("purpose", "attention")
            chosen[purpose].add(choice["name"].replace("AttentionBackendEnum.", "").replace("'", ""))
    return {purpose: ", ".join(sorted(names)) for purpose, names in chosen.items()}


def warnings(log: str) -> dict[str, str]:
    """Gives the warnings of a boot, each under its words alone, since its numbers and paths may vary."""
    booting = log.partition(SERVING)[0].split("\n")
    texts = (lines_of(line)[0][:WARNING_LIMIT] for line in booting if _WARNING.search(line[:200]))
    by_words = {re.sub(r"\S*[/\d]\S*", "", text)[:100]: text for text in texts if text}
    return dict(list(by_words.items())[:MOST_WARNINGS])


def stage(log: str) -> str:
    """Names the stage that a boot has reached, with its percentage if it shows one."""
    for line in reversed(lines_of(log)):
        for name, pattern in _STAGES:
            if re.search(pattern, line):
                done = re.search(r": +(\d{1,3}%)", line)
                return f"{name} ({done[1]})" if done else name
    return "starting up"


def last_line(log: str) -> str:
    return next((line for line in reversed(lines_of(log[-8000:])) if line), "")[:160]


def _by_process(log: str) -> list[tuple[str, str]]:
    """Gives each line that is no native stack frame, after the name of the process that wrote it."""
    lines = []
    for written in re.split(r"[\r\n]+", strip_colours(log)):
        process = _PROCESS.match(written)
        text = _TORCH_PREFIX.sub("", _PREFIX.sub("", written[:LINE_LIMIT]).strip())
        if process and text and not _NATIVE_FRAME.match(text):
            lines.append((process[0], text))
    return lines


def _innermost_frame(earlier: Sequence[str]) -> str:
    """Says where an error was raised, from the lines that its process wrote before it."""
    for line in reversed(earlier[-MOST_FRAME_LINES:]):
        if frame := _FRAME.match(line):
            path = re.sub(r".*(site|dist)-packages/", "", frame["path"])
            return f" ({path[-80:]}:{frame['line']}, in {frame['function'][:40]})"
        if _ERROR.search(line):
            break
    return ""


def last_error(log: str) -> str:
    """Quotes the last error that does not merely follow from another, with its innermost frame."""
    lines = _by_process(log)
    while lines:
        process, line = lines.pop()
        if _ERROR.search(line) and not _CONSEQUENCE.search(line):
            frame = _innermost_frame([text for writer, text in lines if writer == process])
            return line[: QUOTE_LIMIT - len(frame)] + frame
    return ""


def first_traceback(log: str) -> str:
    """Gives the first traceback since the server began to serve. The later ones only follow from it."""
    served = re.split(r"[\r\n]+", strip_colours(log.rpartition(SERVING)[2]))
    of_the_engine = [line for line in served if line.startswith(("(EngineCore", "(Worker"))]
    if any("Traceback" in line for line in of_the_engine):  # the front end also logs one for a mere refusal
        served = of_the_engine
    lines = [_PREFIX.sub("", line[:LINE_LIMIT]) for line in served]
    start = next((at for at, line in enumerate(lines) if line.startswith("Traceback (most recent")), None)
    if start is None:
        return last_error(log)
    end = next((at for at in range(start, len(lines)) if _ERROR.search(lines[at])), len(lines))
    return "\n".join(lines[start : end + 1][-MOST_FRAME_LINES:])


def cause(log: str, guess: bool = True) -> str:
    """The cause of a failure, quoting its line. Without `guess`, only a known kind of cause."""
    lines = [line for _, line in _by_process(log)]
    for name, pattern in _CAUSES:
        if line := next(filter(re.compile(pattern).search, lines), None):
            return f"{name}: {line[:QUOTE_LIMIT]}"
    if not guess:
        return ""
    if error := last_error(log):
        return error
    if not lines:
        return "it wrote nothing to its log"
    return f"its log ends with: {' | '.join(lines[-3:])[-QUOTE_LIMIT:]}"


def matching(patterns: Sequence[str], lines: Iterable[str]) -> dict[str, str]:
    """For each pattern that occurs, its first line."""
    wanted, found = {pattern: compiled(pattern) for pattern in patterns}, dict[str, str]()
    for line in (strip_colours(line).rstrip("\n") for line in lines):
        found = {pattern: line[:500] for pattern, rule in wanted.items() if rule.search(line)} | found
    return found

"""Other tools' results. Each figure keeps its tool's name, because the formulas differ from ours."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone
from math import isfinite
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import read_text
from ..presets.flags import as_text
from ..records.raw import Reply, digest
from ..records.results import FORMAT, Case, Machine, Measurement, PresetResult, RunResult, Summary
from ..records.verdicts import Verdict
from ..redact import scrub_data, strip_colours
from ..workloads.formulas import acceptance_figures, energy_figures, request_figures
from .rows import ROWS_LIMIT, read_rows

_VLLM_BENCH = re.compile(
    r"(mean|median|p\d+)_\w+_ms|\w+_throughput|request_goodput|spec_decode_acceptance_(rate|length)"
)
# All else in its JSON is what --label and --metadata added.
_NO_LABEL = re.compile(
    r"date|model_id|tokenizer_id|num_prompts|request_rate|max_\w+|duration|completed|failed|total_\w+|rtfx"
    r"|(mean|median|std|p\d+)_\w+|\w+_(throughput|goodput)|spec_decode_\w+|endpoint_type"
)
_CONSOLE_NAMES = {
    "output_token_throughput": "output_throughput",
    "acceptance_rate": "spec_decode_acceptance_rate",
    "acceptance_length": "spec_decode_acceptance_length",
}
_LABELS = ("label", "labels", "tag", "tags", "note", "notes")
_GUIDELLM = (
    "requests_per_second",
    "request_latency",
    "time_to_first_token_ms",
    "time_per_output_token_ms",
    "inter_token_latency_ms",
    "output_tokens_per_second",
    "tokens_per_second",
)


@dataclass
class Imported:
    """One run of another tool."""

    tool: str
    model: str | None
    time: datetime | None
    cells: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    identity: dict[str, str] = field(default_factory=dict)
    machine: str | None = None


def _time(text: str) -> datetime:
    parsed = datetime.fromisoformat(text.replace("Z", "+00:00"))
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=timezone.utc)


def _no_failures(succeeded: int, failed: int) -> None:
    if not succeeded:
        raise InputError("all its requests failed, so it is no result")
    if failed:
        raise InputError(
            f"{failed} of its requests failed, so its figures cover only the survivors and are not imported"
        )


def _load_name(concurrency: float | None, rate: object, prompt_tokens: int) -> str:
    return f"c={concurrency and int(concurrency)},rate={rate},in={prompt_tokens}"


def _vllm_bench(data: dict[str, Any]) -> Imported:
    completed = int(data["completed"])
    _no_failures(completed, int(data.get("failed") or 0) or int(data["num_prompts"]) - completed)
    name = _load_name(
        data.get("max_concurrency"), data.get("request_rate"), int(data["total_input_tokens"]) // completed
    )
    time = datetime.strptime(data["date"], "%Y%m%d-%H%M%S").replace(tzinfo=timezone.utc)
    return Imported(
        "vllm-bench",
        data.get("model_id"),
        time,
        {name: {k: v for k, v in data.items() if _VLLM_BENCH.fullmatch(k)}},
        {
            f"label.{k}": str(v)
            for k, v in data.items()
            if isinstance(v, (str, int, float)) and not _NO_LABEL.fullmatch(k)
        },
    )


def _console_numbers(text: str) -> dict[str, float]:
    """Gives the number of each `Name (unit): 1.5` line. Only the unit ms stays in its name."""
    lines = re.findall(r"(?m)([A-Z][^:\n]*):[ \t]+(-?\d+(?:\.\d+)?|inf)[ \t]*$", text)
    return {
        "_".join(re.findall(r"\w+", name.lower().replace("(ms)", "ms").partition("(")[0])): float(value)
        for name, value in lines
    }


def _console_run(before: str, table: str) -> Imported:
    """Reads one table, and the arguments and the load that are printed before it. There is no date."""
    found = _console_numbers(table)
    succeeded = int(found["successful_requests"])
    asked = re.findall(r"num_prompts=(\d+)", before)
    _no_failures(succeeded, int(found.get("failed_requests", int(asked[-1]) - succeeded if asked else 0)))
    load = _console_numbers(before) | found
    rate = load.get("request_rate_configured", load.get("traffic_request_rate", "inf"))
    concurrency = load.get("maximum_request_concurrency", load.get("max_request_concurrency"))
    name = _load_name(concurrency, rate, int(found["total_input_tokens"]) // succeeded)
    figures = {
        _CONSOLE_NAMES.get(key, key): value for key, value in found.items() if not key.startswith("peak")
    }
    models = re.findall(r"\bmodel='([^']+)'", before)
    return Imported(
        "sglang-bench" if "traffic_request_rate" in found else "vllm-bench",
        models[-1] if models else None,
        None,
        {name: {key: value for key, value in figures.items() if _VLLM_BENCH.fullmatch(key)}},
    )


def _console(text: str) -> Iterator[Imported]:
    """Reads what `vllm bench serve` prints, or SGLang's bench_serving, which has the same heading."""
    before, *blocks = re.split(r"=+ Serving Benchmark Result =+", text)
    for block in blocks:
        table, _, after = block.partition("=" * 20)
        yield _console_run(before, table)
        before = after


def _cell_name(prompt: int, output: int, depth: int, concurrency: int, loading: bool) -> str:
    return f"{'ctx ' if loading else ''}pp{int(prompt)} tg{int(output)} d{int(depth)} c{int(concurrency)}"


def _means(cell: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value["mean"] for name, value in cell.items() if isinstance(value, dict) and "mean" in value
    }


def _benchy(data: dict[str, Any]) -> Imported:
    keys = ("prompt_size", "response_size", "context_size", "concurrency", "is_context_prefill_phase")
    cells = {_cell_name(*(cell[key] for key in keys)): _means(cell) for cell in data["benchmarks"]}
    return Imported(
        "llama-benchy",
        data.get("model"),
        _time(data["timestamp"]),
        dict(cells),
        {"tool.version": data["version"]},
    )


def _benchy_table(text: str) -> Iterator[Imported]:
    head, _, *rows = (
        [cell.strip() for cell in line.strip(" |").split("|")]
        for line in text.splitlines()
        if line.lstrip().startswith("|")
    )
    by_model: dict[str, Imported] = {}
    date = re.search(r"date: (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)", text)
    for row in (dict(zip(head, row, strict=False)) for row in rows):
        figures = {
            re.sub(r"\W+", "_", n.replace("t/s", "tps")).strip("_"): float(v.split("±")[0])
            for n, v in row.items()
            if "±" in v
        }
        if figures:
            by_model.setdefault(
                row["model"], Imported("llama-benchy", row["model"], date and _time(date[1]))
            ).cells[row["test"]] = figures
    yield from by_model.values()


def _mjolnir(data: dict[str, Any]) -> Imported:
    keys = ("prompt", "gen", "context", "concurrency", "prefill_phase")
    cells = {_cell_name(*(cell[key] for key in keys)): _means(cell) for cell in data["cells"]}
    identity = {key: str(data[key]) for key in ("image", "config", "backend") if data.get(key)}
    return Imported("mjolnir", data.get("model"), _time(data["ts"]), dict(cells), identity, data.get("host"))


def _guidellm(data: dict[str, Any]) -> Imported:
    first = data["benchmarks"][0]
    model = (
        first["config"]["backend"].get("model") if "config" in first else first["worker"].get("backend_model")
    )
    found = Imported("guidellm", model, datetime.fromtimestamp(first["start_time"], timezone.utc))
    for stage, benchmark in enumerate(data["benchmarks"], 1):
        metrics, strategy = benchmark["metrics"], (benchmark.get("config") or benchmark["args"])["strategy"]
        totals = metrics.get("request_totals") or benchmark["request_totals"]
        _no_failures(totals["successful"], totals["errored"])
        load = strategy.get("rate") or strategy.get("streams") or ""
        found.cells[f"{stage} {strategy['type_']} {load}".strip()] = {
            n: metrics[n]["successful"]["mean"] for n in _GUIDELLM if n in metrics
        }
    return found


def chat_c1_replies(data: dict[str, Any], phase: str) -> list[Reply]:
    replies = []
    for row in (row for row in data["requests"] if row["phase"] == phase):
        first, tokens = row["ttft_ms"] / 1000, row["completion_tokens"]
        last = first + row["tpot_ms"] / 1000 * (tokens - 1)
        replies.append(
            Reply(
                0,
                row["e2e_s"],
                first_token=first,
                last_token=last,
                prompt_tokens=row["prompt_tokens"],
                output_tokens=tokens,
            )
        )
    return replies


def _chat_c1(data: dict[str, Any]) -> Imported:
    command = (data.get("server") or {}).get("cmdline") or []
    found = Imported("chat-c1-v1", command[command.index("serve") + 1] if "serve" in command else None, None)
    for phase in data["bench"]["cohorts"]:
        replies, counters = chat_c1_replies(data, phase), data["counters"].get(phase, {})
        _no_failures(len(replies), 0)
        drafts = {
            "drafts": "vllm:spec_decode_num_drafts_total",
            "accepted": "vllm:spec_decode_num_accepted_tokens_total",
        }
        sensed = data.get("telemetry_summary", {}).get("phases", {}).get(phase, {})
        figures = request_figures(replies, 0) | acceptance_figures(
            {n: counters[k] for n, k in drafts.items() if k in counters}
        )
        figures |= energy_figures(sum(reply.output_tokens or 0 for reply in replies), sensed)
        names = {
            name: name
            for name in ("decode_tps", "e2e_tps", "prefill_tps", "ttft_ms", "tpot_ms", "tokens_per_joule")
        }
        names |= {
            "acceptance_length": "spec_accept_len",
            "power_w": "gpu_w_avg",
            "output_tokens": "out_tokens_mean",
        }
        found.cells[phase] = figures.renamed(names).values
    return found


def _recognise(data: dict[str, Any]) -> Imported:
    for key, reader in (
        ("num_prompts", _vllm_bench),
        ("latency_mode", _benchy),
        ("cells", _mjolnir),
        ("protocol", _chat_c1),
        ("benchmarks", _guidellm),
    ):
        if key in data:
            found = reader(data)
            found.identity |= {f"label.{name}": as_text(data[name]) for name in _LABELS if data.get(name)}
            return found
    if "sharegpt_output_len" in data:
        raise InputError("is the JSON of SGLang's bench_serving, which is not read; import what it printed")
    raise InputError("is no result of vllm bench serve, llama-benchy, guidellm, mjolnir or chat-c1-v1")


def _as_run(found: Imported, path: Path, preset: str | None, machine: str | None) -> RunResult:
    cases = []
    for name, figures in found.cells.items():
        # These tools write 0 for what they did not measure.
        kept = {
            n: float(v)
            for n, v in figures.items()
            if isinstance(v, (int, float)) and isfinite(v) and (v or "accept" in n)
        }
        if metrics := {f"{found.tool}:{n}": Summary(value, [value]) for n, value in kept.items()}:
            key = f"{found.tool}::{name}"
            cases.append(Case(key, "passed", measurements=[Measurement(key, found.tool, metrics=metrics)]))
    if not cases:
        raise InputError("holds no figure, so it is no result")
    time = (found.time or datetime.fromtimestamp(path.stat().st_mtime, timezone.utc)).astimezone(timezone.utc)
    identity = found.identity | ({"model": found.model} if found.model else {})
    name = preset or (found.model or found.tool).rpartition("/")[2]
    result = PresetResult(
        name,
        Machine(machine or found.machine or "imported"),
        Verdict.IMPORTED,
        identity=scrub_data(identity),
        cases=cases,
    )
    run_id = f"{time:%Y%m%d-%H%M%S}-{digest([found.cells, name, result.machine.name, found.time], 8)}"
    return RunResult(
        FORMAT,
        run_id,
        time.isoformat(timespec="seconds"),
        "import",
        f"vllmbench import {path.name}",
        [result],
    )


def read_results(path: Path, preset: str | None = None, machine: str | None = None) -> list[RunResult]:
    text = strip_colours(read_text(path, ROWS_LIMIT))
    is_console = "Serving Benchmark Result" in text and not text.lstrip().startswith(("{", "[{"))
    is_table = path.suffix.lower() == ".md" or re.search(r"(?m)^\s*\| *model *\| *test *\|", text)
    rows = [] if is_console or is_table else read_rows(path, wrappers=())
    try:
        found = (
            _console(text)
            if is_console
            else _benchy_table(text)
            if is_table
            else (_recognise(row) for _, row in rows)
        )
        return [_as_run(one, path, preset, machine) for one in found]
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(
            f"{path}: is not laid out as that tool writes it ({error!r}); use its unedited output"
        ) from None

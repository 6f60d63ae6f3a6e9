"""Stored runs, and the versioned JSON and JSON Lines that all stored files use."""

import gzip
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import InputError, suggest
from ..files import MIB, append_whole, locked, read_text, write_atomically
from ..redact import scrub, scrub_data
from .findings import Code
from .identity import in_brief
from .migration import migrated
from .raw import Batch, digest
from .results import FORMAT, OWN, HistoryEntry, PresetResult, RunResult

STORED_LIMIT = 512 * MIB
RAW_FILE = "requests.jsonl.gz"
PROMPT_END = 400  # characters
RECENT_BYTES = 2 * MIB
T = TypeVar("T")


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def new_id() -> str:
    """Sorts by time; the tail keeps runs that start together apart."""
    return datetime.now(timezone.utc).strftime("%Y%m%d-%H%M%S-%f")[:-3] + secrets.token_hex(1)


def decode(text: str, kind: type[T], where: str) -> T:
    if re.search(r"(?m)^(<{7}|>{7}|={7}$)", text):
        raise InputError(f"{where}: holds merge markers; resolve the conflict. The file was not changed")
    try:
        data = msgspec.json.decode(text)
        version = data.get("format") if isinstance(data, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise InputError(
                f"{where}: has format {version}, and this release reads up to {FORMAT}; "
                "upgrade pytest-vllmbench. The file was not changed"
            )
        return msgspec.convert(data, kind)
    except (msgspec.DecodeError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(
            f"{where}: is torn or damaged ({error}); repair it or restore it. The file was not changed"
        ) from None


def readable_json(record: object) -> str:
    """JSON for people and diffs: a key per line, and lists of numbers on one line."""

    def write(value: Any, indent: str) -> str:
        inner = indent + "  "
        if isinstance(value, dict) and value:
            rows = [f"{inner}{json.dumps(key)}: {write(item, inner)}" for key, item in value.items()]
            return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
        if isinstance(value, list) and any(isinstance(item, (dict, list, str)) for item in value):
            return "[\n" + ",\n".join(inner + write(item, inner) for item in value) + f"\n{indent}]"
        return json.dumps(value, ensure_ascii=False)

    return write(msgspec.to_builtins(record), "") + "\n"


def read_lines(path: Path, kind: type[T], problems: list[str]) -> list[T]:
    """Every good line. Each bad one adds a message to `problems` and stays in the file."""
    entries = []
    lines = read_text(path, STORED_LIMIT).split("\n") if path.exists() else []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                entries.append(decode(line, kind, f"{path}:{number}"))
            except InputError as error:
                problems.append(str(error))
    return entries


@contextmanager
def appending(path: Path, records: Sequence[object]) -> Iterator[str | None]:
    """Appends all of the records or none, and takes them back if the block fails.

    Gives a warning if the file ended in a torn line.
    """
    data = b"".join(msgspec.json.encode(record) + b"\n" for record in records)
    with locked(path.parent):
        size, torn = 0, False
        with suppress(OSError), path.open("rb") as file:  # there may be no file, or an empty one
            size = file.seek(-1, os.SEEK_END) + 1
            torn = file.read() != b"\n"
        append_whole(path, b"\n" + data if torn else data, durable=True)
        try:
            yield (
                f"{path}: its last line was unfinished; it was kept, and new lines follow it"
                if torn
                else None
            )
        except InputError:
            os.truncate(path, size)
            raise


def append_lines(path: Path, records: Sequence[object]) -> str | None:
    with appending(path, records) as warning:
        return warning


def _abridged(prompt: str) -> str:
    """Its start and its end, where the question is. More is scrubbed than is kept, so that no cut halves a secret."""
    if len(prompt) <= 3 * PROMPT_END:
        return scrub(prompt)
    start, end = scrub(prompt[: 2 * PROMPT_END])[:PROMPT_END], scrub(prompt[-2 * PROMPT_END :])[-PROMPT_END:]
    return f"{start} [... about {len(prompt) - 2 * PROMPT_END:,} characters are left out ...] {end}"


def pack_batch(batch: Batch, key: str, phase: str) -> bytes:
    """One gzip member of a requests.jsonl.gz: a line for the batch, then one for each request."""
    head = {"format": FORMAT, "key": key, "phase": phase, "started": batch.started, "label": batch.label}
    head |= {"concurrency": batch.concurrency, "counters": batch.counters, "client": batch.client}
    packer = zlib.compressobj(level=1, wbits=31)  # these bits ask for gzip
    packed = [packer.compress(msgspec.json.encode(head) + b"\n")]
    for request, reply in zip(batch.requests, batch.replies, strict=True):
        cleaned = msgspec.structs.replace(
            reply,
            text=scrub(reply.text),
            reasoning=reply.reasoning and scrub(reply.reasoning),
            error=reply.error and scrub(reply.error),
            tool_calls=reply.tool_calls and scrub_data(msgspec.to_builtins(reply.tool_calls)),
            chunk_times=[int((time - reply.sent) * 1e6) / 1e6 for time in reply.chunk_times],
            chunk_tokens=list(reply.chunk_tokens),
            prompt_token_ids=[],
            ratings=[],
            vector=[],
        )
        prompt = _abridged(request.prompt.text)
        line = msgspec.json.encode({"label": request.prompt.label, "prompt": prompt, "reply": cleaned})
        packed.append(packer.compress(line + b"\n"))
    return b"".join([*packed, packer.flush()])


def _history_entry(run: RunResult, result: PresetResult) -> HistoryEntry:
    trusted = [measurement for measurement in result.trusted() if measurement.metrics]
    return HistoryEntry(
        FORMAT,
        run.id,
        run.time,
        result.name,
        result.machine.name,
        result.verdict,
        {m.key: {name: summary.value for name, summary in m.metrics.items()} for m in trusted},
        in_brief(result.identity),
        result.settings,
        {m.key: digest(m.workload, 8) for m in trusted},
        {name: m.workload["better"] for m in trusted if m.kind == OWN for name in m.metrics},
        result.kept,
        any(measurement.has(Code.BUSY_HOST) for measurement in trusted),
        run.mode == "gate" and bool(result.invocation and result.invocation.settings),
        run.mode == "measure",
        {name: way for m in trusted for name, way in m.directions.items()},
    )


class Store:
    """The results folder: runs/ID/ for each run, and history.jsonl."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.history_path = folder / "history.jsonl"
        self.kept = folder / "kept"  # by `vllmbench up`

    def run_folder(self, run_id: str) -> Path:
        return self.folder / "runs" / run_id

    def save(self, run: RunResult) -> None:
        write_atomically(self.run_folder(run.id) / "result.json", readable_json(run))
        self.hide_from_git()

    def hide_from_git(self) -> None:
        if not (self.folder / ".gitignore").exists():
            write_atomically(self.folder / ".gitignore", "*\n")

    def add_to_history(self, run: RunResult) -> str | None:
        return append_lines(self.history_path, [_history_entry(run, result) for result in run.presets])

    def history(self, problems: list[str]) -> list[HistoryEntry]:
        return sorted(read_lines(self.history_path, HistoryEntry, problems), key=lambda entry: entry.time)

    def recent_history(self) -> list[HistoryEntry]:
        """Only its last lines, which is quick however long it is."""
        entries = []
        with suppress(OSError), self.history_path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - RECENT_BYTES))
            for line in file:
                with suppress(InputError):
                    entries.append(decode(line.decode(errors="replace"), HistoryEntry, ""))
        return sorted(entries, key=lambda entry: entry.time)

    def load(self, name: str) -> RunResult:
        """A run by its id or the start of it, by path, or as `latest` or `previous`."""
        path = Path(name) / "result.json" if Path(name).is_dir() else Path(name)
        if not path.is_file() and not (path := self.run_folder(name) / "result.json").is_file():
            ids = sorted(found.parent.name for found in self.folder.glob("runs/*/result.json"))
            recent = {"latest": ids[-1:], "previous": ids[-2:-1]}
            matches = recent.get(name, [run_id for run_id in ids if run_id.startswith(name)])
            if len(matches) != 1:
                raise InputError(f"{self.folder}: no single run is '{name}'; {suggest(name, matches or ids)}")
            path = self.run_folder(matches[0]) / "result.json"
        return migrated(decode(read_text(path, STORED_LIMIT), RunResult, str(path)))

    def requests(self, run_id: str, preset: str) -> Iterator[dict[str, Any]]:
        """The lines of a preset's raw record, as far as they were written."""
        path = self.run_folder(run_id) / preset_folder(preset) / RAW_FILE
        try:
            with gzip.open(path) as lines:
                yield from map(msgspec.json.decode, lines)
        except (OSError, EOFError, msgspec.DecodeError):
            return


def preset_folder(name: str) -> str:
    """A preset's name as one file name: layers such as models/x have a slash."""
    return name.replace("/", "--")

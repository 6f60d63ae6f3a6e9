import json
import os
import resource
import shutil
import signal
import sys

import pytest
from support import DATA, eventually

from pytest_vllmbench import InputError, redact
from pytest_vllmbench.files import write_atomically
from pytest_vllmbench.gate.baseline import read_baseline
from pytest_vllmbench.records.results import FORMAT, Experiment, HistoryEntry
from pytest_vllmbench.records.store import Store, append_lines, read_lines, readable_json

FORMAT_1 = DATA / "format-1"


def holds_all_of(part, whole):
    if isinstance(part, dict):
        return all(key in whole and holds_all_of(value, whole[key]) for key, value in part.items())
    if isinstance(part, list):
        return len(part) == len(whole) and all(map(holds_all_of, part, whole))
    return part == whole


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_files_of_each_format_open_whole(number):
    folder, problems = DATA / f"format-{number}", []
    baseline, run = read_baseline(folder / "baseline.json"), Store(folder).load(str(folder))
    assert (baseline.format, run.format) == (number, number)
    assert readable_json(baseline) == (folder / "baseline.json").read_text()
    assert holds_all_of(json.loads((folder / "result.json").read_text()), json.loads(readable_json(run)))
    assert run.presets[0].decision.failures[0].cause == "regression"
    assert [entry.verdict for entry in Store(folder).history(problems)][-1] == "regression"
    assert read_lines(folder / "experiments.jsonl", Experiment, problems)[0].numbers["boots"] >= 2
    assert problems == []


def test_a_torn_last_line_is_named_and_kept(tmp_path):
    path = shutil.copy(FORMAT_1 / "history.jsonl", tmp_path / "history.jsonl")
    entries, problems = read_lines(path, HistoryEntry, []), []
    torn = path.read_bytes()[:-40]
    path.write_bytes(torn)
    assert "history.jsonl: its last line was unfinished" in append_lines(path, entries[-1:])
    assert read_lines(path, HistoryEntry, problems) == entries
    assert path.read_bytes().startswith(torn)
    assert f"history.jsonl:{len(entries)}: is torn" in problems[0]


@pytest.mark.parametrize("room", [0, 4, 5, 100])
@pytest.mark.parametrize("write", [write_atomically, lambda path, text: append_lines(path, [text])])
def test_a_full_disk_leaves_the_old_file(tmp_path, room, write):
    (tmp_path / "file").write_text("old\n")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(InputError, match="was not written, and is unchanged"):
            write(tmp_path / "file", "new" * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), (tmp_path / "file").read_text()) == (["file"], "old\n")


def test_a_kill_during_a_write_leaves_the_old_file_or_the_new_one(tmp_path, background):
    code = (
        "import itertools, pathlib, sys; from pytest_vllmbench.files import write_atomically as write\n"
        "for letter in itertools.cycle('ab'): write(pathlib.Path(sys.argv[1]), letter * 500_000)"
    )
    for trial in range(10):
        writer = background(sys.executable, "-c", code, path := tmp_path / str(trial))
        eventually(path.exists)
        writer.send_signal(signal.SIGKILL)
        writer.wait()
        assert path.read_text() in ("a" * 500_000, "b" * 500_000)


@pytest.mark.parametrize(
    "text",
    [
        "'api_key': ['hunter22']",
        "--api-key hunter22",
        "Authorization: Bearer hunter22",
        "HF_TOKEN=hunter22",
        "https://me:hunter22@example.com",
        "hf_hunter22aaaaaaaaaaaaaaaa",
        "/home/hunter22/models",
    ],
)
def test_secrets_and_home_paths_are_known_by_their_shape(text):
    assert "hunter22" not in redact.scrub(text)

"""What the rest costs: the unused plugin, the sensor sampler, and a report over a long history.

The plugin's cost is the median of 100 pairs of pytest runs, with and without it. The sampler reads only the
host's sensors.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
from msgspec.structs import replace

from pytest_vllmbench.host.sampler import Sampler
from pytest_vllmbench.records.store import Store, append_lines
from pytest_vllmbench.reports import html

SAMPLE = Path(__file__).parent.parent / "tests" / "data" / "format-1"


def unused_plugin(folder: Path, pairs: int = 100) -> None:
    (folder / "test_empty.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")

    def run(*options: str) -> float:
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "pytest", *options], cwd=folder, capture_output=True, check=True
        )
        return 1000 * (time.perf_counter() - started)

    off = ("-p", "no:vllmbench")
    times = [(run(), run(*off)) if pair % 2 else (run(*off), run())[::-1] for pair in range(pairs)]
    added, plain = median(a - b for a, b in times), median(b for _, b in times)
    print(f"unused plugin: {added:+.1f} ms on a run of {plain:.0f} ms (median of {pairs} pairs)")


def sampler(seconds: float = 20) -> None:
    sensors = Sampler([], measure_idle=False)
    sensors.follow(os.getpid())
    process = psutil.Process(sensors.pid)
    with sensors.window():
        before = sum(process.cpu_times()[:2])
        time.sleep(seconds)
        print(
            f"sampler, host sensors only: {(sum(process.cpu_times()[:2]) - before) / seconds:.2%} of a core"
        )
    sensors.close()


def report(folder: Path) -> None:
    run, entry = Store(SAMPLE).load(str(SAMPLE)), Store(SAMPLE).history([])[-1]
    html.render(run, Store(folder), [], [])
    for count in (100, 1000, 10_000):
        store = Store(folder / str(count))
        append_lines(store.history_path, [replace(entry, run=str(number)) for number in range(count)])
        started = time.perf_counter()
        page = html.render(run, store, store.history([]), [])
        print(f"report over {count} runs: {time.perf_counter() - started:.2f} s, {len(page) / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        unused_plugin(Path(scratch))
        sampler()
        report(Path(scratch))

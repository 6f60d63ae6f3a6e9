"""How time and memory grow: a soak at ten times its length, many tests, and many rows of prompts.

Each figure is of a whole pytest run on the scripted server of tests/, which here never waits.

Each size runs once, and memory is the peak of the pytest process. A soak's replies wait on disk, while
tests and rows are kept in memory.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

TESTS = Path(__file__).resolve().parent.parent / "tests"
SERVER = "import sys; sys.path.insert(0, sys.argv.pop(1)); from scripted.server import main; main()"
SOAK_SECONDS, TEST_COUNT, ROW_COUNT = 15, 5000, 100_000

SOAK = """
def test_soak(vllm_bench):
    run = vllm_bench.soak({size}, 16, output_tokens=256)
    print("tokens", 16 * 256 * len(run.output_tps.rounds))
"""
MANY_TESTS = """
import pytest

@pytest.mark.parametrize("number", range({size}))
def test_number(vllm_bench, number):
    vllm_bench.record("score", 1.0, better="higher")
"""
ROWS = """
def test_rows(vllm_bench):
    run = vllm_bench.realistic(prompts="rows.jsonl", output_tokens=1, concurrency=64)
    assert len(run.replies) == {size}
"""


def pytest_run(folder: Path, *options: str) -> tuple[float, float, str]:
    """Its seconds, its peak memory in MiB, and what it printed."""
    # Its own peak, which the kernel would otherwise take together with the server's.
    report = (
        "import atexit, resource; atexit.register(lambda: print('peak', resource.getrusage(0).ru_maxrss))"
    )
    (folder / "conftest.py").write_text(report)
    command = [sys.executable, "-m", "pytest", "suites", "-qs", "--vllmbench-preset=p", *options]
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | {"CI": ""}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout[-3000:] + done.stderr[-3000:])
    return time.perf_counter() - started, int(done.stdout.rpartition("peak ")[2]) / 1024, done.stdout


def measure(suite: str, size: int) -> tuple[float, float, str]:
    preset = {
        "model": "tiny",
        "launch": {"command": [sys.executable, "-S", "-c", SERVER, str(TESTS), "serve"]},
        "env": {"SCRIPT_EXACT": "true"},
        "hardware": {"gpus": 0},
        "workload": {"warmup": 0, "rounds": 1},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "suites" / "presets").mkdir(parents=True)
        (folder / "suites" / "presets" / "p.yaml").write_text(yaml.safe_dump(preset))
        (folder / "suites" / "test_growth.py").write_text(suite.format(size=size))
        if suite is ROWS:
            rows = (json.dumps({"prompt": f"Tell story {n}.", "class": f"kind {n % 5}"}) for n in range(size))
            (folder / "rows.jsonl").write_text("\n".join(rows))
        if suite is MANY_TESTS:
            pytest_run(folder, "--vllmbench-update")  # so that each test is compared with an entry
        return pytest_run(folder)


def main() -> None:
    print("| What grows | Sizes | Time, s | Ratio | Memory, MiB | Ratio |\n" + "|---" * 6 + "|")
    for name, suite, small, large in [
        ("A soak's seconds", SOAK, SOAK_SECONDS, 10 * SOAK_SECONDS),
        ("Tests", MANY_TESTS, TEST_COUNT // 10, TEST_COUNT),
        ("Rows of prompts", ROWS, ROW_COUNT // 10, ROW_COUNT),
    ]:
        if sys.argv[1:] and sys.argv[1].lower() not in name.lower():
            continue
        (time_a, memory_a, _), (time_b, memory_b, said) = measure(suite, small), measure(suite, large)
        tokens = f" ({int(said.partition('tokens ')[2].split()[0]):,} tokens)" if suite is SOAK else ""
        print(
            f"| {name} | {small:,} and {large:,}{tokens} | {time_a:.1f} and {time_b:.1f} | {time_b / time_a:.1f} "
            f"| {memory_a:.0f} and {memory_b:.0f} | {memory_b / memory_a:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

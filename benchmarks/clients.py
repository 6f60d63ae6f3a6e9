"""Our load client beside its peers, in one run, against a server that knows the truth. Linux only.

Install each peer in an environment of its own. `vllm-rs`, vLLM's Rust client, lies in its wheel.

The server streams 50 tok/s to each of 256 streams, and a request has 64 tokens. The clients take turns. CPU
is that of all a client's processes, from its first timed request until it exits, so parsing and reporting
are in it. Memory is the peak of its largest process. Ours is a whole pytest run on an attached server,
which checks each answer for a collapse and logs it. It starts later, since it first asks the server what it
can do. Compare ratios within one run, and not figures between machines.
"""

import argparse
import ctypes
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median
from typing import IO, Any, NamedTuple

import contenders
import httpx
import psutil
from contenders import OUTPUT_TOKENS, PEERS, STREAMS, Contender, Job

from pytest_vllmbench.workloads.formulas import percentile

ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER, so that no helper process escapes the count


class Score(NamedTuple):
    cpu_us: float
    ttft_error_ms: float
    rate_error: float
    start_s: float
    memory_mib: float
    seconds: float


def true_rate(rows: list[list[float]], in_waves: bool) -> float:
    if not in_waves:
        return len(rows) * OUTPUT_TOKENS / (max(row[2] for row in rows) - min(row[0] for row in rows))
    waves = [rows[at : at + STREAMS] for at in range(0, len(rows), STREAMS)]
    return fmean(
        STREAMS * (OUTPUT_TOKENS - 1) / (max(r[2] for r in wave) - min(r[1] for r in wave)) for wave in waves
    )


def tree_cpu(pid: int) -> float:
    total = 0.0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def score(contender: Contender, job: Job, signals: IO[bytes], server: int) -> Score:
    """CPU counts from the first timed request until the client has exited, so its parsing is in it."""
    if not contender.server_tokenizes:
        httpx.get(f"{job.url}/no-tokenizer", trust_env=False)
    with (job.folder / "output").open("w") as output:
        started = time.time()
        client = subprocess.Popen(contender.command.split(), cwd=job.folder, stdout=output, stderr=output)
    while not select.select([signals], [], [], 0.1)[0] and client.poll() is None:
        pass
    if client.returncode is not None:
        raise RuntimeError((job.folder / "output").read_text()[-2000:])
    before = tree_cpu(client.pid)
    usages = [os.wait4(client.pid, 0)[2]]
    ended = time.time()
    for orphan in (child for child in psutil.Process().children() if child.pid != server):
        orphan.kill()
        usages.append(os.wait4(orphan.pid, 0)[2])
    rows = [row for row in httpx.get(f"{job.url}/truth", trust_env=False).json() if row[3] == OUTPUT_TOKENS]
    ttfts, rate = contender.report()
    timed = rows[-len(ttfts) :]  # any others were a warm-up
    # By rank, as not every client names its requests. No other pairing gives a smaller error.
    pairs = zip(sorted(ttfts), sorted(1000 * (row[1] - row[0]) for row in timed), strict=True)
    return Score(
        1e6
        * (sum(usage.ru_utime + usage.ru_stime for usage in usages) - before)
        / (len(rows) * OUTPUT_TOKENS),
        percentile(sorted(abs(seen - true) for seen, true in pairs), 0.99),
        rate / true_rate(timed, contender.in_waves) - 1,
        rows[0][0] - started,
        usages[0].ru_maxrss / 1024,
        ended - rows[0][0],
    )


def trial(*arguments: Any) -> Score:
    """In a process of its own: a child's peak memory starts from its parent's, which reports would inflate."""
    with ProcessPoolExecutor(1) as fresh:
        return fresh.submit(_trial, *arguments).result()


def _trial(maker: Callable[[Job, str], Contender], program: str, requests: int, tokenizer: str) -> Score:
    ctypes.CDLL(None).prctl(ADOPT_ORPHANS, 1)
    command = [sys.executable, str(Path(__file__).with_name("timing_server.py"))]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        assert server.stdout
        job = Job(int(server.stdout.readline()), requests, Path(folder), tokenizer)
        return score(maker(job, program), job, server.stdout, server.pid)


def show(scores: dict[str, Score]) -> None:
    print(
        "| Client | CPU, µs/token | p99 TTFT error, ms | Rate error | First request, s | Memory, MiB | Time, s |"
    )
    print("|---" * 7 + "|")
    for name, s in scores.items():
        cells = f"{s.cpu_us:.1f} | {s.ttft_error_ms:.1f} | {s.rate_error:+.2%} | {s.start_s:.2f} | {s.memory_mib:.0f}"
        print(f"| {name} | {cells} | {s.seconds:.1f} |")
    ours, peers = scores["ours"], [found for name, found in scores.items() if name in PEERS]
    print(f"\nCPU, ours / bare reader: {ours.cpu_us / scores['bare reader'].cpu_us:.2f}")
    if peers:
        print(f"CPU, ours / best peer: {ours.cpu_us / min(peer.cpu_us for peer in peers):.2f}")
        print(
            f"TTFT error, ours / best peer: {ours.ttft_error_ms / min(peer.ttft_error_ms for peer in peers):.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2048)
    parser.add_argument(
        "--repeats", type=int, default=3, help="the clients take turns; each figure is a median"
    )
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the peers")
    parser.add_argument(
        "--scale", action="store_true", help="also run ours and vllm-rs once with ten times the requests"
    )
    for peer in PEERS:
        parser.add_argument(f"--{peer}", dest=peer, metavar="PROGRAM")
    options = vars(parser.parse_args())
    makers: dict[str, Callable[[Job, str], Contender]] = {
        "bare reader": contenders.bare,
        "ours": contenders.ours,
    }
    makers |= {name: maker for name, maker in PEERS.items() if options[name]}
    trials: dict[str, list[Score]] = {name: [] for name in makers}
    for _ in range(options["repeats"]):
        for name, maker in makers.items():
            trials[name].append(
                trial(maker, options.get(name, ""), options["requests"], options["tokenizer"])
            )
            print(name, trials[name][-1], file=sys.stderr)
    if options["scale"]:
        for name in makers.keys() & {"ours", "vllm-rs"}:
            more = 10 * options["requests"]
            trials[f"{name} x10"] = [trial(makers[name], options.get(name, ""), more, options["tokenizer"])]
    show({name: Score(*map(median, zip(*found, strict=True))) for name, found in trials.items()})


if __name__ == "__main__":
    main()

"""The time and the memory that `vllmbench profile` takes for a trace of 500 MB, beside Python's own JSON reader."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SIZE = 500_000_000
KERNELS = 500
NAME = "void cutlass::Kernel2<cutlass_80_wmma_tensorop_bf16_s161616gemm_bf16_{}x16_128x1_tn_align8>(Params)"
STACK_FRAMES = {"mostly stack frames": 6, "only kernels": 0}  # for each kernel


def step_events(number: int, frames: int) -> list[dict[str, Any]]:
    """Gives an eager step, with about the fields that PyTorch writes."""
    start = 1e9 + 10_000 * number
    common = {"ph": "X", "pid": 145, "tid": 145, "dur": 12.345}
    mark = "execute_context_0(0)_generation_4(4)"
    events = [common | {"cat": "user_annotation", "name": mark, "ts": start}]
    for at in range(KERNELS):
        ids = {"External id": at, "correlation": number * KERNELS + at + 1}
        shape = {
            "device": 0,
            "stream": 7,
            "registers per thread": 64,
            "grid": [8, 1, 1],
            "block": [128, 1, 1],
        }
        now = common | {"ts": start + 15 * at + 1}
        frame = now | {
            "cat": "python_function",
            "name": f"vllm/model_executor/layers/linear.py({at}): forward",
        }
        events += [frame | {"args": {"Python parent id": at, "Python id": at, "Ev Idx": at}}] * frames
        events.append(now | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "args": ids})
        events.append(now | {"cat": "kernel", "name": NAME.format(at % 40), "args": ids | shape})
    return events


def write_trace(path: Path, frames: int) -> None:
    with path.open("w") as file:
        file.write('{"traceEvents": [{}')
        number = 0
        while file.tell() < SIZE:
            file.write("," + json.dumps(step_events(number, frames))[1:-1])
            number += 1
        file.write("]}")


def measured(*arguments: str) -> tuple[float, float]:
    """Gives the seconds and the peak GiB of a Python command."""
    began = time.monotonic()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.monotonic() - began, usage.ru_maxrss / 2**20


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "rank0.pt.trace.json")
        for name, count in STACK_FRAMES.items():
            write_trace(trace, count)
            seconds, memory = measured("-m", "pytest_vllmbench.cli", "profile", "--traces", str(trace))
            plain_seconds, plain_memory = measured("-c", f"import json; json.load(open({str(trace)!r}))")
            print(
                f"{name}: {seconds:.1f} s and {memory:.2f} GiB, which is {seconds / plain_seconds:.2f} "
                f"and {memory / plain_memory:.2f} times what json.load takes"
            )

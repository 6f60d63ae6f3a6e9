"""The profile reader on a real trace of a CUDA graph whose make-up is known."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
from support import USERS_ENV

from pytest_vllmbench.importers.profiles.traces import read_profile

pytestmark = pytest.mark.gpu
STEPS = 12
PAUSE_MS = 5
# Each step is one graph of matrix products and attention, and then a pause on the host. It prints each part's ms.
GRAPH = f"""
import sys, time, torch
from torch.profiler import ProfilerActivity, profile, record_function
square = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
heads = torch.randn(4, 16, 2048, 64, dtype=torch.float16, device="cuda")
def products():
    for _ in range(8):
        square @ square
def attention():
    for _ in range(4):
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads)
def captured(*parts):
    for part in parts:
        part()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for part in parts:
            part()
    return graph
for part in (products, attention):
    graph, times = captured(part), []
    for _ in range({STEPS}):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(); graph.replay(); end.record(); torch.cuda.synchronize()
        times.append(start.elapsed_time(end))
        time.sleep({PAUSE_MS} / 1000)
    print(sorted(times)[{STEPS // 2}])
graph = captured(products, attention)
with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
    for _ in range({STEPS}):
        with record_function("execute_context_0(0)_generation_4(4)"):
            graph.replay()
        torch.cuda.synchronize()
        time.sleep({PAUSE_MS} / 1000)
profiler.export_chrome_trace(sys.argv[1])
"""


def test_a_graph_of_known_parts_is_split_into_them(tmp_path):
    if not (shutil.which("nvidia-smi") and find_spec("torch")):
        pytest.skip("there is no NVIDIA GPU with PyTorch here")
    trace = tmp_path / "rank0.pt.trace.json"
    printed = subprocess.check_output(
        [sys.executable, "-c", GRAPH, trace], env=os.environ | USERS_ENV, text=True
    )
    products, attention = map(float, printed.split())
    (step,) = read_profile(trace).steps
    print(step)
    assert (step.kind, step.count) == ("decode of 4 requests", STEPS)
    assert (step.classes["gemm"], step.classes["attention"]) == pytest.approx((products, attention), rel=0.2)
    assert PAUSE_MS <= step.classes["idle"] < 2 * PAUSE_MS

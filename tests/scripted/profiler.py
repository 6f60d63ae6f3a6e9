"""Traces in the form that PyTorch's profiler gives them under vLLM, with kernels of known times."""

import asyncio
import gzip
import json
from pathlib import Path

GEMM = "ampere_bf16_s16816gemm_bf16_64x64_ldg8_f2f_stages_64x6_tn"
ATTENTION = "void flash::flash_fwd_splitkv_kernel<Traits<128, (vllm::Fp8KVCacheDataType)0> >(Params)"
DECODE = "0(0)_generation_1(1)"


def events_of(steps, device_clock=0.0):
    """Each step is its make-up, its microseconds, and its kernels as (name, start in the step, duration).

    The host launches a step as one graph, well before the device runs it.
    """
    events, time = [], 1e6
    for number, (make_up, length, kernels) in enumerate(steps, 1):
        launch = {"args": {"correlation": number}, "tid": 1, "ts": time - 300, "dur": 5}
        events.append(
            {
                "cat": "user_annotation",
                "name": f"execute_context_{make_up}",
                "tid": 1,
                "ts": time - 310,
                "dur": 40,
            }
        )
        events.append({"cat": "cuda_runtime", "name": "cudaGraphLaunch", **launch})
        for name, start, duration in kernels:
            events.append(
                launch | {"cat": "kernel", "name": name, "ts": time + start + device_clock, "dur": duration}
            )
        time += length
    return events


def write_trace(path, events):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    return path


async def start(engine):
    engine.traced = []


async def stop(engine):
    script, steps = engine.script, []
    for make_up, seconds in engine.traced:
        extra = max(0.0, 1e6 * seconds - 2000) * (script.slow_kernel == "attention")
        steps.append((make_up, 1e6 * seconds, [(GEMM, 0, 1500), (ATTENTION, 1500, 300 + extra)]))
    engine.traced = None
    if script.profiler == "hangs":
        await asyncio.sleep(3600)
    folder = Path(json.loads(engine.flags["profiler-config"])["torch_profiler_dir"])
    write_trace(folder / "host_1.async_llm.1.pt.trace.json.gz", [])
    write_trace(folder / "rank0.1.pt.trace.json.gz", events_of(steps))

"""Reading a profile, and `vllmbench profile`."""

import gzip
import json

import pytest
from browser import opened
from scripted.profiler import ATTENTION, DECODE, GEMM, events_of, write_trace
from standins.engines import boxed_launch
from support import said, shared

from pytest_vllmbench.importers.profiles import events
from pytest_vllmbench.importers.profiles.kernels import named

USUAL = [(GEMM, 0, 6000), (ATTENTION, 6000, 3000)]


@pytest.fixture
def read(cli, tmp_path):
    def call(*sides):
        paths = [
            side if hasattr(side, "name") else write_trace(tmp_path / f"{at}.json.gz", side)
            for at, side in enumerate(sides)
        ]
        status, text = cli("profile", "--json", "--traces", *paths)
        assert status == 0, text
        return json.loads(text)

    return call


def decoding(kernels=USUAL, length=10_000, count=9, **more):
    return events_of([(DECODE, length, kernels)] * count, **more)


def test_overlapping_streams_share_their_time_whatever_the_devices_clock_says(read):
    kernels = [
        (GEMM, 0, 6000),
        ("ncclDevKernel_AllReduce_Sum(Args)", 4000, 4000),
        ("lab_secret_sauce<4>(int)", 8500, 500),
    ]
    (step,) = read(decoding(kernels, device_clock=-7e6))["steps"]
    assert (step["kind"], step["count"], step["ms"]) == ("decode of 1 request", 9, 10)
    assert {name: ms for name, ms in step["classes"].items() if ms} == {
        "gemm": 5,
        "communication": 3,
        "idle": 1.5,
        "unknown": 0.5,
    }
    assert step["kernels"]["lab_secret_sauce"] == 0.5


def test_only_steps_of_one_make_up_are_pooled_and_one_stall_is_no_median(read):
    steps = [
        ("1(512)_generation_0(0)", 50_000, USUAL),
        *[(DECODE, 10_000, USUAL)] * 4,
        (DECODE, 900_000, USUAL),
    ]
    steps += [("0(0)_generation_2(8)", 12_000, USUAL)] * 3
    assert [(step["kind"], step["ms"]) for step in read(events_of(steps))["steps"]] == [
        ("decode of 1 request", 10),
        ("decode of 2 requests with 6 draft tokens", 12),
        ("prefill of 512 tokens", 50),
    ]


def test_a_release_with_no_marks_is_read_by_its_stack_frames(read):
    frames = (
        "vllm/v1/worker/gpu_worker.py(1): execute_model",
        "vllm/v1/worker/gpu_model_runner.py(2): execute_model",
    )
    trace = decoding()
    marks = [event for event in trace if event["cat"] == "user_annotation"]
    trace = [event for event in trace if event not in marks]
    trace += [
        mark | {"cat": "python_function", "name": name, "ts": mark["ts"] + at, "dur": 30 - 9 * at}
        for mark in marks
        for at, name in enumerate(frames)
    ]
    assert [(step["count"], step["ms"]) for step in read(trace)["steps"]] == [(9, 10)]


def test_on_a_cpu_each_operator_has_its_own_time_and_attention_its_parts(read):
    operators = [
        ("aten::linear", 0, 4000),
        ("_C::onednn_mm", 500, 3000),
        ("vllm::unified_attention", 5000, 2000),
        ("aten::mm", 5500, 1000),
    ]
    trace = [event for event in decoding(kernels=[]) if event["cat"] == "user_annotation"]
    trace += [
        {"cat": "cpu_op", "name": name, "tid": 1, "ts": mark["ts"] + start, "dur": length}
        for mark in trace
        for name, start, length in operators
    ]
    (step,) = read(trace)["steps"]
    assert (step["classes"], step["kernels"]["aten::linear"]) == (
        {"gemm": 4, "idle": 4, "attention": 2, "moe": 0},
        1,
    )


@pytest.mark.parametrize(
    ("kernels", "length", "culprit"),
    [
        ([(GEMM, 0, 6000), (ATTENTION, 6000, 5000)], 12_000, "attention"),
        (USUAL, 12_000, "idle"),
        ([*USUAL, ("brand_new_kernel", 9000, 2000)], 12_000, "unknown"),
        ([(GEMM, 0, 7200), (ATTENTION, 7200, 3600)], 12_000, None),
        ([(GEMM, 0, 3000), (ATTENTION, 3000, 6000)], 10_000, None),
    ],
    ids=["attention", "host", "new kernel", "all alike", "no slower"],
)
def test_the_class_that_has_grown_is_the_culprit(read, kernels, length, culprit):
    assert read(decoding(), decoding(kernels, length))["culprit"] == culprit


def test_one_slow_prefill_is_a_place_and_one_more_request_is_none(cli, tmp_path):
    def last_line(*prefills):
        for name, lengths in zip("ab", ([10_000], prefills), strict=True):
            steps = [("1(512)_generation_0(0)", length, [(ATTENTION, 0, length)]) for length in lengths]
            write_trace(tmp_path / name, events_of([*steps, *[(DECODE, 10_000, USUAL)] * 9]))
        return cli("profile", "--traces", tmp_path / "a", tmp_path / "b")[1].splitlines()[-1]

    assert last_line(100_000).startswith("attention went from 10 to 100 ms in a prefill of 512 tokens")
    assert last_line(10_000, 10_000).startswith("no culprit")


def test_of_several_ranks_the_one_that_the_others_wait_for_is_shown(read, tmp_path):
    write_trace(tmp_path / "ranks/rank0.json.gz", decoding([(GEMM, 0, 2000), ("ncclAllReduce", 2000, 7000)]))
    write_trace(tmp_path / "ranks/rank1.json.gz", decoding([(GEMM, 0, 8000), ("ncclAllReduce", 8000, 1000)]))
    write_trace(tmp_path / "ranks/host.async_llm.1.json.gz", [])
    found = read(tmp_path / "ranks")
    assert (found["ranks"], found["source"], found["steps"][0]["classes"]["gemm"]) == (2, "rank1.json.gz", 8)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (ATTENTION, "attention"),
        ("void paged_attention_kernel<bf16, (vllm::Fp8KVCacheDataType)0>(int)", "attention"),
        ("void flashinfer::BatchPrefillWithPagedKVCacheKernel<Traits>(Params)", "attention"),
        (
            "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<Gemm> > >(P)",
            "attention",
        ),
        ("void vllm::reshape_and_cache_flash_kernel<bf16>(int)", "kv cache"),
        (
            "_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalIN4cute5tupleIJiiiiEEEEEEvNT_6ParamsE",
            "gemm",
        ),
        (
            "_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalINS1_17GroupProblemShapeIiEEEEEvNT_6ParamsE",
            "moe",
        ),
        ("void marlin_moe_wna16::Marlin<1l, 128>(int4 const*)", "moe"),
        ("void marlin::Marlin<1l, 128>(int4 const*)", "gemm"),
        ("triton_poi_fused_constant_pad_nd_moe_forward_addmm_1", "fused"),
        ("void my::summation_kernel<GemmTraits, Attention>(moe::Params)", "unknown"),
        ("void cutlass::Kernel2<lab_special>(Params)", "unknown"),
        ("vllm::gdn_attention_core", "mamba"),
        ("deep_gemm::sm90_fp8_mqa_logits<64>(int)", "attention"),
        ("aten::upsample_bicubic2d", "unknown"),
        ("indexer_k_quant_and_cache_kernel", "kv cache"),
        ("_Z", "unknown"),
        ("", "unknown"),
    ],
)
def test_a_kernel_is_classed_by_its_name_and_never_by_its_arguments(name, kind):
    assert named(name)[1] == kind


WHOLE = json.dumps({"traceEvents": decoding()}).encode()


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (gzip.compress(WHOLE)[:200], "is cut off"),
        (WHOLE[:900], "is cut off"),
        (b'{"traceEvents": [{"cat": "python_function", "name": "generate"}]}', "is the front end's trace"),
        (b'{"traceEvents": [{"cat": "kernel", "name": "k", "ts": 1, "dur": 1}]}', "has no mark of a step"),
        (b"  Name   Self CPU %   Self CPU", "is the profiler's table"),
        (b'{"some": "other file"}', "is no trace of PyTorch's profiler"),
        (gzip.compress(WHOLE + b" " * (2 << 20)), "holds over 1 MiB, which is the limit"),
    ],
    ids=range(7),
)
def test_a_trace_that_cannot_be_read_gets_its_reason(cli, tmp_path, monkeypatch, content, why):
    monkeypatch.setattr(events, "SIZE_LIMIT", 1 << 20)
    (tmp_path / "trace").write_bytes(content)
    status, text = cli("profile", "--traces", tmp_path / "trace")
    assert (status, text.startswith(f"error: {tmp_path}/trace: "), why in text) == (2, True, True)


@pytest.mark.parametrize(
    ("name", "count", "ms", "classes"),
    [
        ("nvllm-gb10-flashinfer", 10, 77.0, {"gemm": 72.0, "idle": 0.9, "moe": 0}),
        ("ijpq-gptoss-1", 14, 12.5, {"moe": 5.7, "gemm": 3.9, "idle": 1.2}),
        ("ijpq-gptoss-2", 14, 12.1, {"idle": 1.2}),
        ("tracelens-vllm-decode-full", 1, 10.7, {"moe": 7.5, "idle": 0}),
        ("tracelens-b200-eager", 1, 84.5, {"moe": 5.8, "idle": 72.9}),
    ],
)
def test_traces_of_real_gpus_give_their_known_figures(read, name, count, ms, classes):
    steps = read(shared(f"traces/{name}.json.gz"))["steps"]
    assert (steps[0]["count"], steps[0]["ms"]) == (count, pytest.approx(ms, rel=0.01))
    assert {name: steps[0]["classes"][name] for name in classes} == pytest.approx(
        classes, rel=0.025, abs=0.06
    )
    assert all(sum(step["classes"].values()) == pytest.approx(step["ms"], rel=0.001) for step in steps)


def test_two_equal_runs_on_a_real_gpu_show_no_culprit(cli):
    first, second = (shared(f"traces/ijpq-gptoss-{number}.json.gz") for number in (1, 2))
    for pair in ((first, second), (second, first)):
        assert cli("profile", "--traces", *pair)[1].splitlines()[-1].startswith("no culprit")


@pytest.mark.parametrize("in_a_container", [False, True])
def test_a_preset_is_profiled_with_and_without_a_change(project, use_engine, in_a_container):
    if in_a_container:
        use_engine("docker")
        project.preset(launch=boxed_launch(project), hardware={"gpus": 0})
    result = project.cli("profile", "p", "--set", "SCRIPT_TPOT=0.004")
    result.stdout.fnmatch_lines(
        [
            "  attention *0.30 *2.30 *+2.00",
            "attention went from 0.3 to 2.3 ms in a decode of 1 request, most of all flash::flash_fwd*",
        ]
    )
    assert (result.ret, "with the profiler off" in said(result)) == (0, True)
    if not in_a_container:
        assert project.survivors == []
        with opened(next(project.store.folder.glob("experiments/*/*.html"))) as page:
            assert page.locator(".js-plotly-plot .barlayer .point").count() >= 6


def test_an_attached_server_is_never_profiled(project, serve):
    project.preset(launch={"url": serve()})
    assert "an attached one is never profiled" in said(project.cli("profile", "p"))

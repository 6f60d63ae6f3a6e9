import io
import random
from functools import partial
from types import SimpleNamespace

import pytest
from support import DATA, shared

from pytest_vllmbench import Preset
from pytest_vllmbench.errors import ServerError
from pytest_vllmbench.progress import Heartbeat
from pytest_vllmbench.redact import scrub
from pytest_vllmbench.servers import bootlog, connection
from pytest_vllmbench.servers.watchdog import copy_log


def log(name):
    return shared(f"corpus/logs/{name}.log").read_text()


@pytest.mark.parametrize(
    ("name", "kind", "quoted"),
    [
        ("fail-0.13.0-cuda-oom", "out of memory", "CUDA out of memory"),
        ("fail-0.25.1-kv-too-small", "KV cache too small", "121840"),
        ("fail-0.25.1-max-len-rejected", "bad flag", "User-specified max_model_len"),
        ("fail-0.25.1-unknown-flag", "bad flag", "unrecognized arguments"),
        ("fail-xpu-device-lost-wrapper", "device lost", "DEVICE_LOST"),
    ],
)
def test_each_failed_boot_is_given_its_real_cause(name, kind, quoted):
    cause = bootlog.cause(log(name))
    assert cause.startswith(kind)
    assert quoted in cause


@pytest.mark.parametrize(
    ("name", "facts", "fallback"),
    [
        ("boot-0.8.5-sampler-fallback", {}, "Falling back"),
        ("boot-0.10.0-then-request-error", {}, ""),
        ("boot-0.13.0-ansi", {}, ""),
        ("boot-0.24.0-xpu-mtp", {"kv_tokens": 8777}, ""),
        ("boot-0.25.1-cudagraph-fallback", {}, "PIECEWISE"),
    ],
)
def test_good_boots_have_facts_and_no_cause(name, facts, fallback):
    found = bootlog.facts(log(name))
    assert {"load_s", "kv_tokens", "init_s"} <= found.keys()
    assert facts.items() <= found.items()
    assert fallback in "".join(bootlog.fallbacks(log(name)))
    assert bootlog.cause(log(name), guess=False) == ""


def test_a_slow_load_is_read_through_colour_codes():
    assert bootlog.facts(log("boot-0.13.0-ansi"))["load_s"] == pytest.approx(854, abs=5)


def test_the_key_in_a_real_log_is_removed():
    assert "'api_key': '[redacted]'" in scrub(log("boot-0.10.0-then-request-error"))


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "illegal memory access"),
        ("huggingface_hub.errors.GatedRepoError: 401 Client Error.", "gated model"),
        ("ImportError: no module named flash", "ImportError"),
    ],
)
def test_the_cause_is_not_the_last_error(line, kind):
    assert bootlog.cause(
        f"(EngineCore pid=7) {line}\nRuntimeError: Engine core initialization failed."
    ).startswith(kind)


def test_an_error_is_quoted_with_the_innermost_frame_of_its_own_process():
    worker = "(Worker_TP0 pid=8) ERROR 01-01 00:00:00 [a.py:1] "
    lines = [
        f"{worker}Traceback (most recent call last):",
        f'{worker}  File "/env/site-packages/vllm/v1/worker.py", line 3, in start',
        f'{worker}  File "/env/site-packages/vllm/models/heron.py", line 41, in load_weights',
        '(Worker_TP1 pid=9)   File "/env/site-packages/vllm/v1/worker.py", line 2, in other',
        f"{worker}    layer = layers[7]",
        f"{worker}IndexError: list index out of range",
        "(EngineCore pid=7) Exception: WorkerProc initialization failed. See stack trace for root cause.",
    ]
    assert bootlog.cause("\n".join(lines)) == (
        "IndexError: list index out of range (vllm/models/heron.py:41, in load_weights)"
    )


def test_an_error_takes_no_frame_from_an_earlier_one():
    text = '[rank0]:   File "a.py", line 1, in f\n[rank0]: KeyError: 1\n'
    assert bootlog.cause(text) == "KeyError: 1 (a.py:1, in f)"
    assert bootlog.cause(f"{text}[rank0]: OSError: gone") == "OSError: gone"


def test_a_crash_in_native_code_is_quoted_by_its_cause_and_not_by_its_frames():
    text = (DATA / "more-inputs/nccl-hang.log").read_text()
    cause = bootlog.cause(text)
    assert cause.startswith("NCCL timeout: [Rank 1] Watchdog caught collective operation timeout")
    assert cause.endswith("before timing out.")
    frames = text[text.index("frame #0") :]
    assert bootlog.cause(f"Fatal: no peer\n{frames}") == "its log ends with: Fatal: no peer"


def test_the_stages_of_a_real_boot():
    lines = log("boot-0.25.1-cudagraph-fallback").split("\n")
    stages = [bootlog.stage("\n".join(lines[:count])) for count in range(len(lines))]
    assert "loading the weights (47%)" in stages
    assert list(dict.fromkeys(stage.partition(" (")[0] for stage in stages)) == [
        "starting up",
        "reading the model's config",
        "starting the engine",
        "loading the weights",
        "compiling and sizing the KV cache",
        "warming up",
        "capturing graphs",
        "starting the API server",
    ]


def test_progress_names_the_stage_and_not_the_last_line(tmp_path, monkeypatch, free_port):
    monkeypatch.setattr(connection, "Heartbeat", partial(Heartbeat, interval=0))
    (tmp_path / "log").write_text("Starting to load model m...\nNo CUDA runtime is found\n")
    endings = iter([None, "exited"])
    server = SimpleNamespace(port=free_port(), ending=lambda: next(endings))
    messages = []
    with pytest.raises(ServerError, match="exited while booting"):
        connection.Connection(Preset(), server, tmp_path / "log").wait_until_ready(messages.append)
    assert [message.partition("] ")[2] for message in messages] == ["booting: loading the weights"]


def test_fuzzed_logs_never_crash():
    rng = random.Random(6)
    parts = [
        "KV cache size: ",
        "Model loading took ",
        " GiB and ",
        " s",
        " tokens",
        "1",
        ".",
        ",",
        "9" * 400,
        "\x1b[",
        "\n",
        "(",
    ]
    for _ in range(2000):
        text = "".join(rng.choices(parts, k=rng.randint(0, 30)))
        assert all(0 <= value < float("inf") for value in bootlog.facts(text).values())
        assert len(bootlog.cause(text)) <= 400


def test_a_log_past_its_limit_keeps_its_start_and_its_end(tmp_path):
    copy_log(io.BytesIO(b"first\n" + (b"x" * 999 + b"\n") * 3000 + b"last\n"), tmp_path / "log", limit=10_000)
    kept = (tmp_path / "log").read_text()
    assert (kept[:5], kept[-5:], "passed its limit" in kept, len(kept) < 1_100_000) == (
        "first",
        "last\n",
        True,
        True,
    )

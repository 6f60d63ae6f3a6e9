import io
import random

import pytest
from support import shared

from pytest_vllmbench.redact import scrub
from pytest_vllmbench.servers import bootlog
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
        assert len(bootlog.cause(text)) <= 530


def test_a_log_past_its_limit_keeps_its_start_and_its_end(tmp_path):
    copy_log(io.BytesIO(b"first\n" + (b"x" * 999 + b"\n") * 3000 + b"last\n"), tmp_path / "log", limit=10_000)
    kept = (tmp_path / "log").read_text()
    assert (kept[:5], kept[-5:], "passed its limit" in kept, len(kept) < 1_100_000) == (
        "first",
        "last\n",
        True,
        True,
    )

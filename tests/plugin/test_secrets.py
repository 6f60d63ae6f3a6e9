"""A secret reaches no terminal and no file, wherever the preset has it."""

import gzip

import pytest
from support import said

from pytest_vllmbench import Preset, redact
from pytest_vllmbench.presets.secrets import remember_secrets
from pytest_vllmbench.reports.upstream import serve_script

SECRET = "plum-4f9c2e7ab1d04c55b6e8-quince-7731aa02-pear"
SUITE = """
def test_speed(vllm_bench):
    vllm_bench.throughput()

def test_whole(vllm_preset, vllm_server):
    shown = [vllm_server.url, vllm_preset.env, vllm_preset.client.extra_body, vllm_preset.client.headers]
    print(shown)
    assert shown == []

def test_shortened(vllm_preset):
    assert [*vllm_preset.env.values()][-1] == "x"
"""


@pytest.mark.parametrize("place", ["url", "env", "body", "header"])
def test_it_is_kept_out(project, serve, place):
    keys = {
        "url": lambda: {"launch": {"url": f"{serve(command='far', exact=True)}?sig={SECRET}"}},
        "env": lambda: {"env": {"Z_SERVICE_KEY": SECRET}},
        "body": lambda: {"client": {"extra_body": {"metadata": {"auth": [SECRET]}}}},
        "header": lambda: {"client": {"headers": {"X-Tenant": SECRET}}},
    }
    project.preset(**keys[place]())
    project.suite(SUITE)
    failed = project.run("--junitxml=junit.xml", "--showlocals")
    failed.assert_outcomes(passed=1, failed=2)
    changed = "client.processes=1" if place == "url" else "env.SCRIPT_COLLAPSE_OVER=3"
    runs = [
        failed,
        project.run("-k", "speed", "--vllmbench-update"),
        project.cli("ab", "p", "--set", changed, "--max-boots=4", "--", "-k", "speed"),
    ]
    assert (project.path / "baselines" / "experiments.jsonl").exists()
    stored = [
        project.path / "junit.xml",
        *project.path.glob("baselines/**/*.*"),
        *project.path.glob(".vllmbench/**/*.*"),
    ]
    texts = [
        (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).decode() for path in stored
    ]
    for text in [*map(said, runs), *texts]:
        assert SECRET[:9] not in text
        assert SECRET[-9:] not in text


def test_what_shapes_the_answer_is_no_secret(monkeypatch):
    monkeypatch.setenv("EFFORT", "medium")
    monkeypatch.setenv("TENANT", SECRET)
    schema = {"properties": {"key": {"type": "string"}}}
    body = {"guided_json": schema, "reasoning_effort": "${EFFORT}", "user": "${TENANT}"}
    remember_secrets(Preset(client={"extra_body": body}))
    assert redact.scrub(f"string medium {SECRET}") == "string medium [redacted]"


@pytest.mark.parametrize(
    "name",
    [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AZURE_STORAGE_ACCOUNT_KEY",
        "AZURE_STORAGE_CONNECTION_STRING",
        "LANGFUSE_SECRET_KEY_2",
        "HF_TOKEN_READ",
        "PGPASSWORD",
        "GITHUB_PAT",
        "OTEL_EXPORTER_OTLP_HEADERS",
    ],
)
def test_a_command_to_share_names_a_credential_and_does_not_hold_it(name):
    script = serve_script(Preset(model="m", env={name: "only-for-me"}), boot=None)
    assert f'{name}="${{{name}}}"' in script
    assert "only-for-me" not in script


@pytest.mark.parametrize(
    "name",
    ["EOS_TOKEN_ID", "HF_TOKEN_PATH", "VLLM_TOKEN_BUDGET", "PER_TOKEN_8", "LMCACHE_CACHE_KEY", "FUSE_PASS"],
)
def test_a_setting_is_no_secret(name):
    assert f"{name}=123456" in serve_script(Preset(model="m", env={name: "123456"}), boot=None)


def test_an_aws_key_is_known_by_its_shape():
    assert redact.scrub(f"denied for AKIA{'X' * 16}") == "denied for [redacted]"

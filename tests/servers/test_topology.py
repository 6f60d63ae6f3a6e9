"""Scripted servers behind the real vllm-router, and caches that ignore the salt."""

import json
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import httpx
import pytest
from support import SPECULATION, eventually, journal_entries, said, summed_up

from pytest_vllmbench.client.scrape import Scrape
from pytest_vllmbench.records.raw import Reply, cache_hits

TIMED = ("-k", "realistic or throughput")
COLD_AND_CACHED = """
def test_cold(vllm_bench):
    vllm_bench.throughput(600, concurrency=2)

def test_cached(vllm_bench):
    assert vllm_bench.throughput(depth=600, cached=True).cache_hit_rate > 0.7
"""


@pytest.fixture
def routed(project, serve, background, free_port):
    """Starts a server for each script and a router, points the preset at it, and gives the servers' URLs."""

    def start(mode, named=None, scripts=({}, {}), **keys):
        usual = {
            "exact": True,
            "live": str(project.path / "live.json"),
            "step": 0.004,
            "accept": 0.9,
            "journal": str(project.journal),
        }
        urls = [serve(SPECULATION, **usual | script).removesuffix("/v1") for script in scripts]
        workers = ["--worker-urls", *urls]
        if mode == "apart":
            workers = ["--vllm-pd-disaggregation", "--prefill", urls[0], "--decode", urls[1]]
        port = free_port()
        background(
            *(Path(sys.executable).with_name("vllm-router"), "--policy=round_robin", *workers),
            *(f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"),
            stdout=subprocess.DEVNULL,
        )
        eventually(lambda: is_up(f"http://127.0.0.1:{port}/health"))
        listed = [f"{urls[0]}/metrics", *urls[1:]][:named]
        project.use_shipped_suites()
        project.preset(launch={"url": f"http://127.0.0.1:{port}", "metrics_urls": listed}, env=None, **keys)
        return urls

    return start


def is_up(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def findings(project):
    return {finding.code for found in project.latest.measurements() for finding in found.findings}


@pytest.mark.parametrize("mode", ["replicas", "apart"])
def test_the_shipped_suites_gate_a_router(project, routed, mode, monkeypatch):
    routed(mode, client={"api_key": "the-routers-own-key"})
    project.record()
    monkeypatch.setenv("CI", "true")
    result = project.run()
    assert (result.ret, project.latest.verdict) == (0, "pass"), said(result)
    by_kind = {found.kind: found for found in project.latest.measurements()}
    assert by_kind.pop("features").features["stop"].state == "works"
    assert {finding.code for found in by_kind.values() for finding in found.findings} <= {"queued"}
    assert by_kind["realistic"].metrics["step_ms"].value == pytest.approx(4)
    assert {"acceptance", "consistency cached"} <= by_kind.keys()
    project.live(step=0.005)
    assert (project.run(*TIMED).ret, project.latest.verdict) == (1, "regression")
    assert journal_entries(project.journal, "scraped_with") == []

    project.live(step=0.004, fault="foreign", fault_after=0)
    project.run(*TIMED)
    assert "foreign_traffic" in findings(project)


@pytest.mark.parametrize(
    ("mode", "seen"), [("replicas", "shows one replica at a time"), ("apart", "has no /metrics")]
)
def test_without_metrics_urls_it_says_what_it_did_not_see(project, routed, mode, seen):
    first, _ = routed(mode, named=0)
    result = project.run(*TIMED)
    assert result.ret == 0, said(result)
    note = f"*Note: the server is a router, and *{seen}*launch.metrics_urls: ?*{first}/metrics*"
    assert fnmatch(summed_up(result), note)
    assert findings(project) - {"cache_unknown"} == {"idle_unknown", "steps_unknown"}


def test_metrics_urls_must_be_the_servers_that_answer(project, routed, serve):
    first, second = routed("replicas", named=1)
    assert "names 1 server(s), and the router has 2" in said(project.run(*TIMED))
    project.preset(launch={"url": first, "metrics_urls": [second]}, env=None)
    assert "none of these servers counted a request" in said(project.run(*TIMED))


def test_one_slow_replica_among_four_is_reached(project, routed):
    live = project.path / "third.json"
    routed("replicas", scripts=[{}, {}, {"live": str(live)}, {}])
    project.suite("def test_alone(vllm_bench):\n    vllm_bench.throughput()\n", "test_alone.py")
    project.record("-k", "test_alone")
    live.write_text(json.dumps({"step": 0.008}))
    assert [project.run("-k", "test_alone").ret for _ in range(3)] == [1] * 3


@pytest.mark.parametrize("place", [0, 2])
def test_the_audit_finds_the_one_replica_that_is_wrong(project, routed, place):
    scripts = [{"state_fault": "deep"} if at == place else {} for at in range(3)]
    routed("replicas", scripts=scripts, quality={"audit": {"paths": ["alone", "depth"]}})
    result = project.run("-k", "test_audit")
    assert (project.latest.verdict, "wrong at a depth" in said(result)) == ("fast-but-invalid", True)


def test_the_handing_over_does_not_hide_the_hits_of_a_prefiller_that_ignores_the_salt(project, routed):
    routed("apart", scripts=[{"cache": "outside", "details": False}, {"details": False}])
    project.suite(COLD_AND_CACHED, "test_cold.py")
    result = project.run("-k", "test_cold and not cached")
    assert (result.ret, "ignores cache_salt" in said(result)) == (0, True), said(result)


def test_a_replica_that_cannot_be_read_is_named(project, serve, free_port):
    url, dead = serve(exact=True), f"http://127.0.0.1:{free_port()}/metrics"
    project.preset(launch={"url": url, "metrics_urls": [url, dead]}, env=None)
    result = project.run("-k", "speed")
    assert (result.ret, f"launch.metrics_urls: {dead} did not answer" in said(result)) == (1, True)
    project.preset(launch={"url": url, "metrics_urls": [url, url.replace("/v1", "/metrics")]}, env=None)
    assert "names a server twice" in said(project.run())


def test_one_replicas_gain_does_not_hide_the_restart_of_another():
    before, after = (Scrape.sum_of([Scrape({"finished": n}) for n in counts]) for counts in ((5, 5), (20, 0)))
    assert (after.since(before), after.restarted_since(before)) == ({"finished": 10}, True)


@pytest.mark.parametrize("cache", ["outside", "shared"])
def test_a_cache_that_ignores_the_salt_is_kept_cold_by_a_nonce(project, cache):
    project.suite(COLD_AND_CACHED)
    project.preset(script={"prefill": 0.0001, "cache": cache, "jitter": 0, "drift": 0})
    result = project.run()
    assert (result.ret, "ignores cache_salt" in said(result), findings(project)) == (0, True, set()), said(
        result
    )
    cold = next(project.latest.measurements())
    assert cold.metrics["ttft_ms"].value == pytest.approx(10 + 60, abs=0.5)


def test_to_ignore_the_salt_is_a_lost_feature_and_to_start_later_is_a_failure(project):
    project.suite(COLD_AND_CACHED)
    project.record()
    assert "the server lost its obedience to cache_salt" in said(project.run(cache="outside"))
    project.suite(f"""
def test_cold(vllm_bench):
    open("live.json", "w").write({json.dumps({"cache": "outside"})!r})
    vllm_bench.throughput(600)
""")
    assert "cache_hit: 512 prompt tokens came from the cache in a cold test" in said(project.run())


def test_an_outside_hit_counts_where_usage_does_not_report_it():
    assert cache_hits([Reply(0, 0)], {"cache_hits": 0, "external_cache_hits": 512}) == 512

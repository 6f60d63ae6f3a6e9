"""How to start each load client, and where it reports its TTFTs (ms) and its rate (tok/s)."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_vllmbench.records.store import Store

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 256, 128, 64
Report = tuple[list[float], float]


@dataclass(frozen=True)
class Job:
    port: int
    requests: int
    folder: Path
    tokenizer: str

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_text())


@dataclass(frozen=True)
class Contender:
    command: str
    report: Callable[[], Report]
    in_waves: bool = False  # its rate is for each wave, from the first token on
    server_tokenizes: bool = True


def ours(job: Job, _: str) -> Contender:
    (job.folder / "pytest.ini").write_text("[pytest]\n")
    (job.folder / "p.yaml").write_text(f"launch: {{url: '{job.url}'}}\nworkload: {{rounds: 1, warmup: 0}}\n")
    call = f"throughput({PROMPT_TOKENS}, {OUTPUT_TOKENS}, {STREAMS}, requests={job.requests})"
    (job.folder / "test_load.py").write_text(f"def test_load(vllm_bench):\n    vllm_bench.{call}\n")

    def report() -> Report:
        store = Store(job.folder / ".vllmbench")
        run = store.load("latest")
        replies = [line["reply"] for line in store.requests(run.id, "p") if "reply" in line]
        rate = next(run.presets[0].measurements()).metrics["output_tps"].value
        return [1000 * (reply["first_token"] - reply["sent"]) for reply in replies], rate

    return Contender(f"{sys.executable} -m pytest -p no:benchmark --vllmbench-preset=p.yaml", report)


def bare(job: Job, _: str) -> Contender:
    script = Path(__file__).resolve().with_name("bare_reader.py")
    command = f"{sys.executable} {script} {job.port} {STREAMS} {job.requests} {OUTPUT_TOKENS}"
    return Contender(command, lambda: (job.read("output")["ttfts"], job.read("output")["rate"]))


def vllm_bench(job: Job, program: str) -> Contender:
    return Contender(
        f"{program} bench serve --base-url {job.url} --model m --tokenizer {job.tokenizer} --backend openai-chat "
        f"--endpoint /v1/chat/completions --dataset-name random --random-input-len {PROMPT_TOKENS} "
        f"--random-output-len {OUTPUT_TOKENS} --num-prompts {job.requests} --max-concurrency {STREAMS} "
        "--disable-tqdm --save-result --save-detailed --result-filename out.json",
        lambda: (
            [1000 * ttft for ttft in job.read("out.json")["ttfts"]],
            job.read("out.json")["output_throughput"],
        ),
    )


def vllm_rust(job: Job, program: str) -> Contender:
    """It takes the Python client's flags, and uses its own tokenizer only if the server has none."""
    return replace(vllm_bench(job, program), server_tokenizes=False)


def aiperf(job: Job, program: str) -> Contender:
    def report() -> Report:
        records = map(json.loads, (job.folder / "out" / "profile_export.jsonl").read_text().splitlines())
        rate = job.read("out/profile_export_aiperf.json")["output_token_throughput"]["avg"]
        return [record["metrics"]["time_to_first_token"]["value"] for record in records], rate

    return Contender(
        f"{program} profile --url {job.url} --model m --tokenizer {job.tokenizer} --endpoint-type chat --streaming "
        f"--isl {PROMPT_TOKENS} --osl {OUTPUT_TOKENS} --concurrency {STREAMS} --request-count {job.requests} "
        "--use-server-token-count --no-gpu-telemetry --no-server-metrics --ui-type none --artifact-dir out",
        report,
    )


def guidellm(job: Job, program: str) -> Contender:
    def report() -> Report:
        found = job.read("benchmarks.json")["benchmarks"][0]
        rate = found["metrics"]["output_tokens_per_second"]["successful"]["mean"]
        return [request["time_to_first_token_ms"] for request in found["requests"]["successful"]], rate

    return Contender(
        f"{program} run --backend kind=openai_http,target={job.url},model=m --profile kind=concurrent,streams={STREAMS} "
        f"--constraint kind=max_requests,count={job.requests} --tokenizer kind=huggingface_auto,model={job.tokenizer} "
        f"--data kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS} "
        "--output kind=json,path=benchmarks.json",
        report,
    )


def llama_benchy(job: Job, program: str) -> Contender:
    def report() -> Report:
        found = job.read("out.json")["benchmarks"][0]
        return found["e2e_ttft"]["values"], found["tg_throughput"]["mean"]

    return Contender(
        f"{program} --base-url {job.url}/v1 --model m --tokenizer {job.tokenizer} --pp {PROMPT_TOKENS} "
        f"--tg {OUTPUT_TOKENS} --concurrency {STREAMS} --runs {job.requests // STREAMS} --no-warmup --skip-coherence "
        f"--no-adapt-prompt --latency-mode none --book-url {job.url}/book --format json --save-result out.json",
        report,
        in_waves=True,
    )


PEERS = {
    "vllm": vllm_bench,
    "vllm-rs": vllm_rust,
    "aiperf": aiperf,
    "guidellm": guidellm,
    "llama-benchy": llama_benchy,
}

import random
from contextlib import suppress
from pathlib import Path

import pytest
from support import shared, write_files

from pytest_vllmbench import InputError
from pytest_vllmbench.importers.setups.detect import import_file
from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.presets.render import RENDERERS

THOR = "QUASAR-QAT/Qwen3.8-27B-QUASAR-NVFP4"
# For each file: its model, how many flags and variables it has, some of their values, and what cannot be known.
CORPUS = {
    "labs/thor-mtp.config.yaml": (THOR, 35, 0, {"server.max-model-len": 204800, "server.max-num-batched-tokens": 16384, "server.enforce-eager": False}, ""),
    "labs/thor-dflash2.config.yaml": (THOR, 34, 0, {"server.speculative-config.method": "dflash"}, ""),
    "labs/kbench-targets.yaml": ("brain", 12, 0, {"server.speculative-config.num_speculative_tokens": 2, "sampling.top_k": 20}, "checkpoint"),
    "labs/genesis-27b.compose.yaml": ("/models/Qwen3.6-27B-int4-AutoRound", 3, 30, {"server.speculative-config.num_speculative_tokens": 4}, ""),
    "corpus/native/host-port-lora.yaml": ("/data/user/models/qwen2.5-7B", 7, 0, {"server.enforce-eager": True}, ""),
    "corpus/native/mjolnir-27b-env-only-variant.yaml": (THOR, 34, 0, {"server.kv-cache-dtype": "fp6_e2m3"}, ".env"),
    "corpus/native/recipes-gptoss-eagle3.yaml": (None, 6, 0, {"server.enable-prefix-caching": False}, "no model"),
    "corpus/commands/docker-bash-c-i.txt": ("QuantTrio/Qwen3-VL-30B-A3B-Instruct-AWQ", 2, 0, {"launch.network": "host"}, ""),
    "corpus/commands/docker-official-image.txt": ("zai-org/GLM-5.1-FP8", 6, 0, {"server.chat-template-content-format": "string"}, ""),
    "corpus/commands/docker-xpu-substitution.txt": ("/model", 10, 6, {"launch.gpu_access": "intel"}, "IMAGE is not set"),
    "corpus/commands/dotted-spec-config.txt": ("zai-org/GLM-4.7-FP8", 5, 0, {"server.speculative-config.method": "mtp"}, ""),
    "corpus/commands/env-prefix-json.txt": ("osoleve/Qwen3.5-27B-NVFP4-MTP", 11, 2, {"env.VLLM_SLEEP_WHEN_IDLE": "1"}, ""),
    "corpus/compose/anchors-opaque-launcher.yml single": (None, 0, 1, {"launch.args": ["single"], "launch.port": 18020}, "opaque launcher"),
    "corpus/compose/bash-c-nested-defaults.yml": ("/root/.cache/huggingface/gemma-4-12b-it", 14, 16, {"server.override-generation-config.top_k": 64}, "only its host can answer"),
    "corpus/compose/folded-extra-args.yml": ("RedHatAI/gemma-3-12b-it-quantized.w8a8", 3, 2, {"launch.gpu_access": "nvidia-runtime"}, ""),
    "corpus/compose/sndr-prod-35b.yml": ("/models/Qwen3.6-35B-A3B-FP8", 19, None, {"env.VLLM_API_KEY": "${VLLM_API_KEY}"}, ""),
    "corpus/compose/string-command-from-env.yml": (None, 0, 8, {"env.VLLM_ATTENTION_BACKEND": "FLASH_ATTN"}, "VLLM_ARGS"),
    "corpus/compose/two-vllm-services.yml vllm-medium": ("Qwen/Qwen2.5-3B-Instruct", 4, 1, {"server.gpu-memory-utilization": 0.2}, ""),
}  # fmt: skip


@pytest.fixture
def imported(tmp_path):
    def through_a_file(path, service=None, variables=None):
        draft = import_file(path, variables or {}, service)
        write_files(tmp_path, {"presets/p.yaml": draft.text(str(path))})
        return Library(tmp_path / "presets").load("p"), "\n".join(draft.unknown)

    return through_a_file


@pytest.fixture
def pasted(tmp_path, imported):
    def from_text(text, name="command.txt", **more):
        (tmp_path / name).write_text(text)
        return imported(tmp_path / name, **more)

    return from_text


@pytest.mark.parametrize("case", CORPUS)
def test_real_files_import_and_survive_a_round_trip(case, imported, pasted):
    (name, *service), (model, flags, variables, values, unknown) = case.split(), CORPUS[case]
    preset, not_known = imported(shared(name), *service)
    assert (preset.model, len(preset.server)) == (model, flags)
    assert variables in (None, len(preset.env))
    assert {key: preset.settings[key] for key in values} == values
    assert unknown in not_known
    if preset.unsettled:
        return
    for form in ("docker", "compose") if preset.launch.image else ("command",):
        again, _ = pasted(RENDERERS[form](preset), "again.yml" if form == "compose" else "again.txt")
        assert (again.model, again.server, again.env) == (preset.model, preset.server, preset.env), form
        assert preset.launch.url or again.launch == preset.launch, form


def test_several_services_need_a_choice(imported):
    with pytest.raises(InputError, match=r"vllm-small, vllm-medium, vllm-large\); choose one with --service"):
        imported(shared("corpus/compose/two-vllm-services.yml"))


def test_importing_runs_nothing_and_names_what_it_cannot_know(pasted, tmp_path):
    preset, unknown = pasted(
        f"vllm serve m --seed $(touch {tmp_path}/ran) --dtype `touch {tmp_path}/ran` -tp $GPUS"
    )
    assert not (tmp_path / "ran").exists()
    assert preset.server == {"seed": "<unknown>", "dtype": "<unknown>", "tensor-parallel-size": "${GPUS}"}
    assert "would have to be run" in unknown
    assert "the variable GPUS is not set" in unknown


def test_secrets_become_references(pasted, tmp_path):
    text = "HF_TOKEN=hunter2-a python -m vllm.entrypoints.openai.api_server --model m --api-key hunter2-b --x $MY_TOKEN"
    preset, _ = pasted(text, variables={"MY_TOKEN": "hunter2-c"})
    assert preset.env == {"HF_TOKEN": "${HF_TOKEN}", "VLLM_API_KEY": "${VLLM_API_KEY}"}
    assert "hunter2" not in (tmp_path / "presets" / "p.yaml").read_text()


def test_compose_reads_its_env_files(pasted, tmp_path):
    write_files(tmp_path, {".env": "LEN=4K", "vllm.env": "A=1\nB=1"})
    service = "image: vllm/vllm-openai:v1\n    env_file: vllm.env\n    environment: [B=2]"
    preset, _ = pasted(
        f"services:\n  a:\n    {service}\n    command: --model m --max-model-len ${{LEN:-1}}", "c.yml"
    )
    assert (preset.server, preset.env) == ({"max-model-len": 4096}, {"A": "1", "B": "2"})


def test_fuzzed_commands_give_a_preset_or_a_clear_error():
    rng = random.Random(5)
    seeds = [
        """A=1 vllm serve m --a 1 --b-config '{"x": 1}' --c.d+ 1,2 -O3 \\\n --no-e ${V:-x} # note""",
        """docker run --gpus '"device=0"' -e A -v /a:/b --ulimit a=1 i bash -lc "x; exec vllm serve m $@" -- --f""",
    ]
    scraps = [*"'\"`$(){}\\;|&#=.,-+ \n", "${", "$(", "--", "$@", " bash -c ", " vllm serve ", "", "--model "]
    made = 0
    for _ in range(3000):
        text = rng.choice(seeds)
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(scraps) + text[at + rng.choice([0, 0, 1, 8]) :]
        with suppress(InputError):
            made += bool(import_file(Path("-"), {}, text=text).finished("-"))
    assert made > 500

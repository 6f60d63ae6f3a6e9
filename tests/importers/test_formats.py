"""Units, compose layers, manifests, recipes, and YAML that is none of ours."""

import pytest
import yaml
from support import said, write_files

from pytest_vllmbench import InputError, Preset
from pytest_vllmbench.importers.setups.detect import Given, import_file
from pytest_vllmbench.presets.flags import from_argv, to_argv
from pytest_vllmbench.presets.lint import near_misses


@pytest.fixture
def imported(tmp_path):
    """The first of the files."""

    def run(files, service=None):
        write_files(
            tmp_path,
            {name: text if isinstance(text, str) else yaml.safe_dump(text) for name, text in files.items()},
        )
        return import_file(tmp_path / next(iter(files)), {}, service, given=Given(root=tmp_path)).finished(
            "f"
        )

    return run


def test_a_unit_with_its_files_and_drop_ins(imported, tmp_path):
    unit = f"""[Service]
Environment=LEN=1 "MORE=--dtype half"
EnvironmentFile={tmp_path}/vars
ExecStart=/old
"""
    later = """[Service]
ExecStart=
ExecStart=-/opt/vllm serve m $MORE $UNSET \\
# --enforce-eager \\
  --max-model-len ${LEN} --speculative-config '{"method": "mtp"}' --chat-template 100%%
"""
    preset = imported({"a.service": unit, "vars": "LEN=2\n", "a.service.d/1.conf": later})
    assert preset["server"] == {
        "dtype": "half",
        "max-model-len": 2,
        "speculative-config": {"method": "mtp"},
        "chat-template": "100%",
    }
    assert (preset["env"], "unsettled" in preset) == ({"LEN": "2", "MORE": "--dtype half"}, False)
    (tmp_path / "vars").unlink()
    assert "EnvironmentFile" in imported({"a.service": unit})["unsettled"][0]


def test_compose_extends_an_override_and_a_config_in_a_mount(imported):
    base = {
        "image": "vllm/vllm-openai:v1",
        "volumes": ["./conf:/conf:ro", "./a:/data"],
        "environment": ["A=1", "B=1"],
    }
    files = {
        "deploy/compose.yml": {
            "services": {
                "llm": {
                    "extends": {"file": "base/common.yml", "service": "b"},
                    "command": "m --config /conf/c.yaml",
                }
            }
        },
        "deploy/base/common.yml": {"services": {"b": base}},
        "deploy/base/conf/c.yaml": {"max-num-seqs": 3, "enable-prefix-caching": False},
        "deploy/compose.override.yml": {
            "services": {"llm": {"environment": {"B": "2"}, "volumes": ["./b:/data"], "pull_policy": "daily"}}
        },
    }
    preset = imported(files)
    assert (preset["server"], preset["env"], preset["launch"]["pull"]) == (
        {"max-num-seqs": 3},
        {"A": "1", "B": "2"},
        "always",
    )
    assert preset["launch"]["volumes"] == ["./deploy/base/conf:/conf:ro", "./deploy/b:/data"]


def test_a_containers_script_that_patches_vllm_stays_and_gets_our_flags(imported):
    script = 'python /patch.py\nif [ "$$FAST" = 1 ]; then X=--enforce-eager; fi\nvllm serve m $$X'
    service = {"image": "i", "entrypoint": ["bash", "-c", script], "environment": {"FAST": "1"}}
    preset = imported({"c.yml": {"services": {"a": service}}})
    assert preset["server"] == {"enforce-eager": True}
    assert preset["launch"]["entrypoint"][2].splitlines()[::2] == ["python /patch.py", 'exec vllm serve "$@"']


def test_a_manifest_with_a_config_map_a_secret_and_a_claim(imported):
    container = {
        "name": "s",
        "image": "vllm/vllm-openai:v0.11.0",
        "args": ["$(MODEL)", "--config", "/etc/v/c.yaml", "-O3"],
        "envFrom": [{"configMapRef": {"name": "vars"}}],
        "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "t"}}}],
        "resources": {"limits": {"nvidia.com/gpu": "2"}},
        "volumeMounts": [{"name": "c", "mountPath": "/etc/v"}, {"name": "m", "mountPath": "/models"}],
    }
    volumes = [
        {"name": "c", "configMap": {"name": "conf"}},
        {"name": "m", "persistentVolumeClaim": {"claimName": "m"}},
    ]
    documents = [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "vars"},
            "data": {"MODEL": "/models/m"},
        },
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "conf"},
            "data": {"c.yaml": "seed: 4"},
        },
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "p"},
            "spec": {"containers": [container], "volumes": volumes},
        },
    ]
    preset = imported({"k.yaml": yaml.safe_dump_all(documents)})
    assert (preset["model"], preset["server"]) == (
        "/models/m",
        {"seed": 4, "compilation-config": {"level": 3}},
    )
    assert (preset["env"]["HF_TOKEN"], preset["hardware"]) == ("${HF_TOKEN}", {"gpus": 2})
    assert preset["unsettled"] == ["model is in /models, a volume of the cluster; add it to launch.volumes"]


def test_recipes_with_no_command_with_doubled_braces_and_with_variants(imported):
    recipe = {
        "model": "m",
        "container": "i",
        "defaults": {"tensor_parallel": 2, "enforce_eager": True, "k": 3},
    }
    assert imported({"r.yaml": recipe})["server"] == {"tensor-parallel-size": 2, "enforce-eager": True}
    command = """vllm serve {model} -sc '{{"num_speculative_tokens": {k}}}'"""
    preset = imported({"r.yaml": recipe | {"command": command, "mods": ["fix"]}})
    assert (preset["server"], len(preset["unsettled"])) == (
        {"speculative-config": {"num_speculative_tokens": 3}},
        1,
    )
    catalogue = {
        "model": {"model_id": "m"},
        "features": {
            "reasoning": {"args": ["--reasoning-parser", "qwen3"]},
            "spec": {"args": ["--spec-tokens", "3"]},
        },
        "opt_in_features": ["spec"],
        "variants": {"default": {}, "awq": {"model_id": "m-awq", "extra_args": ["-q", "awq"]}},
    }
    preset = imported({"r.yaml": catalogue}, "awq")
    assert (preset["model"], preset["server"]) == (
        "m-awq",
        {"quantization": "awq", "reasoning-parser": "qwen3"},
    )


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("model_list: []", "a LiteLLM config"),
        ("model: m\nlearning_rate: 1\nepochs: 2\nseed: 1", "YAML of some other tool"),
        ("model: m\nvllm: {max-num-seqs: 2}", "YAML of some other tool"),
        ("- hosts: all", "a YAML list"),
        ("kind: Pod\nimage: {{ .Values.image }}", "a Helm template"),
        ("apiVersion: v1\nkind: InferenceService", r"Kubernetes YAML \(InferenceService\)"),
        ("model: m\nruntime: sglang\ncontainer: i", "a sparkrun recipe for the runtime sglang"),
    ],
)
def test_other_yaml_is_refused_by_name(imported, text, name):
    with pytest.raises(InputError, match=f"is {name}"):
        imported({"f.yaml": text})


def test_flags_have_the_names_and_the_arity_of_vllms_parser():
    words = "m --disable-access-log-for-endpoints /a --middleware x --middleware y -n 2 -r 1 -pcp 2 -dpl 1 -O.level=3"
    flags, positional = from_argv(words.split())
    assert (positional, flags) == (["m"], {
        "disable-access-log-for-endpoints": "/a", "middleware": ["x", "y"], "nnodes": 2, "node-rank": 1,
        "prefill-context-parallel-size": 2, "data-parallel-size-local": 1, "compilation-config": {"level": 3},
    })  # fmt: skip
    assert from_argv(to_argv(flags))[0] == flags
    assert from_argv(["--log-error-stack", "m"]) == ({"log-error-stack": True}, ["m"])


def test_a_near_miss_is_pointed_out_before_the_boot_and_a_forks_flag_passes(project, imported):
    assert near_misses(Preset(server={"enable-turbo-cache": True, "max-num-seqs": 1})) == []
    assert imported({"c.yaml": "model: m\nturbo-level: 2"})["server"] == {"turbo-level": 2}
    project.preset(server={"max-num-seq": 4})
    output = said(project.run("-k", "speed"))
    assert output.index(
        "server.max-num-seq: is no flag of vLLM; did you mean 'max-num-seqs'?"
    ) < output.index("booting")

"""A run's identity is what ran."""

import json

import pytest
from standins.engines import boxed_launch
from support import shared, summed_up, write_files

from pytest_vllmbench.servers import bootlog

ENGINE = "INFO 01-01 00:00:00 [core.py:1] Initializing a V1 LLM engine (v1) with config: model='m', "


def logging(config, backend, *warnings):
    lines = [
        ENGINE + config,
        f"INFO 01-01 00:00:00 [cuda.py:1] Using {backend} attention backend out of all.",
    ]
    return "\n".join([*lines, *(f"WARNING 01-01 00:00:00 [a.py:1] {text}" for text in warnings)])


def test_what_an_upgrade_changed_is_named_with_what_matters_first(lab, pypi):
    for version, torch in (("1.0", "2.11.0"), ("1.1", "2.13.0")):
        pypi.add(version, requires=[f"torch=={torch}", f"aiohttp=={version}"])
        pypi.add(torch, "torch")
        pypi.add(version, "aiohttp")
    logs = {
        "1.0": logging("async_scheduling=False, gone=1", "FLASH_ATTN", "It took 3 s", "An old one"),
        "1.1": logging("async_scheduling=True, added=1", "FLASHINFER", "It took 5 s", "Graphs are off"),
    }
    rules = [[{"SCRIPT_VERSION": version}, {"log": log}] for version, log in logs.items()]
    lab.preset(launch={"requirements": ["vllm==1.0"]}, script={"rules": rules})
    assert lab.run("--vllmbench-update").ret == 0
    result = lab.run("--vllmbench-set=vllm=1.1")
    assert lab.latest.changes == [
        "requirements: vllm==1.0 -> vllm==1.1",
        "version: 1.0 -> 1.1",
        "package.torch: 2.11.0 -> 2.13.0",
        "backend.attention: FLASH_ATTN -> FLASHINFER",
        "config.async_scheduling: False -> True",
        "new warning: Graphs are off",
        "package.aiohttp: 1.0 -> 1.1",
        "package.vllm: 1.0 -> 1.1",
    ]
    assert "package.torch: 2.11.0 -> 2.13.0" in summed_up(result)
    assert (lab.run().ret, lab.latest.changes, lab.latest.unseen) == (0, [], [])


def test_an_edit_inside_the_installed_vllm_is_seen(lab, pypi, tmp_path):
    pypi.add("1.0")
    lab.preset(launch={"requirements": ["vllm==1.0"]})
    assert lab.run("--vllmbench-update").ret == 0
    next(tmp_path.glob("cache/**/vllm/worker/steps.py")).write_text("SECONDS = 0.004")
    assert (lab.run().ret, [change.partition(":")[0] for change in lab.latest.changes]) == (1, ["build.vllm"])


def test_a_rebuilt_library_of_a_checkout_and_an_edited_plugin_are_seen(lab, from_source, tmp_path):
    source = json.dumps({"url": (tmp_path / "plugin").as_uri(), "dir_info": {"editable": True}})
    files = {"src/plugin-1.dist-info/direct_url.json": source, "src/.git/info/exclude": "*.so\n*-info"}
    write_files(tmp_path, files | {"src/vllm/_C.so": "old", "plugin/hook.py": "old"})
    lab.preset(**from_source)
    assert lab.run("--vllmbench-update").ret == 0
    write_files(tmp_path, {"src/vllm/_C.so": "new", "plugin/hook.py": "new"})
    lab.run()
    assert {"build.plugin", "build.vllm.libraries"} <= {
        change.partition(":")[0] for change in lab.latest.changes
    }


def test_a_launcher_is_known_by_its_content_and_by_what_it_starts(lab):
    def launcher(slots, fusion):
        command = f'exec bin/vllm serve tiny --host 127.0.0.1 --port "$1" --max-num-seqs {slots}'
        write_files(
            lab.path,
            {"start.sh": f"export LAB_FUSION={fusion} CCL_WORKERS={slots} LAB_TOKEN=s3cr3t-1\n{command}"},
        )

    lab.preset(launch={"command": ["sh", "start.sh"], "pass_flags": False, "args": ["{port}"]})
    launcher(8, 0)
    assert lab.run("--vllmbench-update").ret == 0
    assert (lab.run().ret, lab.latest.changes) == (0, [])
    launcher(4, 1)
    lab.run()
    assert lab.latest.changes[0].startswith("file.start.sh: ")
    assert lab.latest.changes[1:] == [
        "live.env.CCL_WORKERS: 8 -> 4",
        "live.env.LAB_FUSION: 0 -> 1",
        "live.max-num-seqs: 8 -> 4",
    ]
    assert lab.latest.identity["package.pytest"] == pytest.__version__
    assert "s3cr3t" not in json.dumps(lab.latest.identity)


def through_a_shell(redirection):
    return {"command": ["sh", "-c", f'bin/vllm serve "$@" {redirection}', "sh"]}


def test_a_log_that_comes_after_the_first_answer_is_awaited(project):
    late = "2>&1 | (until grep -qs path journal.jsonl; do sleep 0.02; done; sleep 0.3; cat)"
    project.preset(launch=through_a_shell(late), script={"log": logging("a=1", "FLASH_ATTN")})
    assert project.run("-k", "speed").ret == 0
    identity = project.latest.identity
    assert (identity.get("boot.kv_tokens"), identity.get("backend.attention")) == ("23296", "FLASH_ATTN")


def test_a_log_that_never_comes_is_said_to_be_unseen(project):
    project.preset(launch=through_a_shell("> /dev/null 2>&1"))
    project.record("-k", "speed")
    assert project.run("-k", "speed").ret == 0
    assert project.latest.unseen == ["the server's logged config, which could not be seen"]


def test_an_attached_server_keeps_its_own_switches_and_says_what_was_not_seen(lab, serve):
    own = {"GENESIS_ENABLE_P67": "1", "CCL_ATL_TRANSPORT": "ofi", "LAB_FUSION": "on", "OLDPWD": "/a"}
    lab.preset(launch={"url": serve(env=own, exact=True)}, env=None)
    assert lab.run("--vllmbench-update").ret == 0
    result = lab.run()
    kept = {name for name in own if f"live.env.{name}" in lab.latest.identity}
    assert (own.keys() - kept, lab.latest.identity["package.pytest"]) == ({"OLDPWD"}, pytest.__version__)
    result.stdout.fnmatch_lines(["Not compared: the server's logged config, which could not be seen"])


@pytest.mark.parametrize("kind", ["docker", "podman"])
def test_the_packages_inside_a_container_are_seen(lab, use_engine, kind):
    use_engine(kind)
    lab.preset(launch=boxed_launch(lab), hardware={"gpus": 0})
    assert (lab.run("--vllmbench-update").ret, lab.run().ret) == (0, 0)
    assert lab.latest.identity["package.pytest"] == pytest.__version__
    assert (lab.latest.changes, lab.latest.unseen) == ([], [])


def test_an_old_baseline_shows_no_false_difference_and_no_false_sameness(lab):
    lab.preset(script={"log": logging("a=1", "FLASH_ATTN", "A warning")})
    lab.record()
    baseline = lab.baseline()
    newer = ("package.", "build.", "live.", "shell.", "file.", "config.", "backend.", "warning.", "seen")
    for name, stack in baseline["stacks"].items():
        baseline["stacks"][name] = {key: value for key, value in stack.items() if not key.startswith(newer)}
    lab.baseline_path().write_text(json.dumps(baseline))
    lab.live(tpot=0.004)
    result = lab.run()
    assert (lab.latest.verdict, lab.latest.changes) == ("regression", [])
    result.stdout.fnmatch_lines(["Not compared: the server's packages, *, which the baseline lacks"])
    assert "the setup is the baseline's, as far as it could be compared" in summed_up(result)


def test_the_config_is_read_without_what_varies_from_boot_to_boot():
    from pytest_vllmbench.servers.engine_config import read

    line = (
        "spec=SpeculativeConfig(method='ngram', n=3), dtype=torch.float32, compilation_config={'mode': "
        "<CompilationMode.NONE: 0>, 'cache_dir': '/a, (b', 'ops': {'b', 'a'}, 'hook': <Pass object at 0x7f1>}"
    )
    assert read(ENGINE + line + "\nINFO next=line") == {
        "spec": "set",
        "spec.method": "ngram",
        "spec.n": "3",
        "dtype": "torch.float32",
        "compilation_config": "set",
        "compilation_config.mode": "NONE",
        "compilation_config.ops": "{'a', 'b'}",
        "compilation_config.hook": "<Pass object>",
    }


@pytest.mark.parametrize(
    ("line", "chosen"),
    [
        ("Using Flash Attention backend on V1 engine.", {"attention": "Flash Attention"}),
        ("Using AttentionBackendEnum.FLASHINFER backend.", {"attention": "FLASHINFER"}),
        ("Using 'MARLIN' WNA16 MoE backend.", {"MoE": "MARLIN WNA16"}),
        ("Using backend AttentionBackendEnum.FLASH_ATTN for vit attention", {"vit attention": "FLASH_ATTN"}),
        ("Selected CutlassKernel for Fp8LinearMethod", {"Fp8LinearMethod": "CutlassKernel"}),
        ("Using max model len 2048", {}),
    ],
)
def test_the_back_ends_are_read(line, chosen):
    assert bootlog.backends(f"(EngineCore pid=1) INFO 01-01 00:00:00 [a.py:1] {line}") == chosen


def test_the_logs_of_real_gpus_give_their_config():
    from pytest_vllmbench.servers.observed import log_identity

    logs = [path.read_text(errors="replace") for path in shared("corpus/logs").iterdir()]
    identities = [log_identity(log) for log in logs if "LLM engine (" in log]
    assert len(identities) > 4
    assert all(found["config.dtype"].startswith("torch.") for found in identities)
    assert sum("backend.attention" in found for found in identities) > 3

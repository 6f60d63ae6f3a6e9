"""Five labs' own files, through import, preflight, record and the gate, each on a stand-in for its host."""

import pytest
import yaml
from standins.engines import boxed_launch
from standins.hosts import A5000, RTX_3090, RYZEN, SPARK, TEGRA, THOR, TWO_B70S, uuid
from support import said, shared, write_files

from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.servers.ports import listeners


@pytest.fixture
def lab(project, cli, monkeypatch, tmp_path):
    """Imports a file. What it gives adds a layer with the stand-ins, and runs the rest."""
    monkeypatch.delenv("VLLMBENCH_MACHINE")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))

    def imported(file, *options):
        assert cli("preset", "import", shared(file), "--name", "lab", *options)[0] == 0
        return Library(project.path / "suites" / "presets").load("lab")

    def gated(**layer):
        project.preset(
            extends=["lab"], **{"model": Library(project.path / "suites/presets").load("lab").model} | layer
        )
        status, output = cli("preflight", "p")
        assert status == 0, output
        recorded = project.cli("record", "p", "--boots", "1")
        assert recorded.ret == 0, said(recorded)
        project.run()
        assert project.latest.verdict == "pass"
        return project.latest

    return imported, gated


def in_a_box(project, model=None, **launch):
    """The image is a stand-in, and so is the model's folder."""
    own = boxed_launch(project)
    if model:
        own["volumes"].append(f"{project.path / 'bin'}:{model}:ro")
    return own | launch


def test_a_thor_with_a_native_config(lab, project, host, use_engine, tmp_path):
    use_engine("docker with toolkit")
    host.install(THOR)
    host.add(TEGRA)
    model = lab[0]("labs/thor-mtp.config.yaml").model
    write_files(tmp_path, {f"hf/hub/models--{model.replace('/', '--')}/snapshots/a/config.json": "{}"})
    # Its memory is that of the host that runs this test.
    result = lab[1](launch=in_a_box(project), server={"gpu-memory-utilization": 0.01})
    assert (result.machine.name, result.machine.facts["power_mode"]) == ("1x-nvidia-thor", "1")
    assert project.boots[0]["env"] == {"NVIDIA_VISIBLE_DEVICES": "0"}


def test_two_b70s_beside_a_ryzen_with_a_pasted_docker_run(lab, project, host, use_engine, monkeypatch):
    use_engine("docker")
    host.add(RYZEN, TWO_B70S)
    monkeypatch.setenv("IMAGE", "xpu")
    assert lab[0]("corpus/commands/docker-xpu-substitution.txt").launch.gpu_access == "intel"
    result = lab[1](
        launch=in_a_box(project, "/model", gpu_access="none")
    )  # no engine can grant a /dev/dri that is not there
    assert (result.machine.name, result.machine.facts["power_limit_w"]) == ("1x-intel-arc-pro-b70", "275")


def test_a_sparks_own_service_over_ssh_from_a_registry(lab, project, host, serve, request):
    preset = lab[0]("labs/kbench-targets.yaml")
    url = serve(preset.server | {"served-model-name": "brain"}, exact=True)
    host.install(SPARK | {"pids": min(listeners(int(url.split(":")[2][:-3])))})
    hosts = {"your-node": {"ssh": request.getfixturevalue("sshd")}}
    write_files(project.path, {"suites/presets/hosts.yaml": yaml.safe_dump(hosts)})
    result = lab[1](launch={"url": url}, host="your-node", env=None)
    assert (result.machine.facts["gpu"], result.identity["server.moe-backend"]) == (
        "NVIDIA GB10",
        "flashinfer_cutlass",
    )


def test_a_desktop_3090_with_an_opaque_launcher_and_a_power_limit(lab, project, host, use_engine, background):
    use_engine("docker with toolkit")
    host.install(RTX_3090 | {"pids": background("sleep", "300").pid, "memory": "24576 316 260"})
    lab[0]("corpus/compose/anchors-opaque-launcher.yml", "--service", "single")
    start = ["sh", "-c", f"exec {project.vllm} serve tiny --host 127.0.0.1 --port {{port}}"]
    result = lab[1](
        launch=in_a_box(project, entrypoint=start),
        before=[f"printf 250000 > {host.nvml}/0/limit_mw"],
        after=[f"printf 350000 > {host.nvml}/0/limit_mw"],
        hardware={"max_power_w": 250, "cool_below_c": 45},
    )
    assert result.machine.facts["power_limit_w"] == "250"
    assert any(finding.code == "gpu_neighbour" for found in result.trusted() for finding in found.findings)


def test_two_a5000s_with_a_compose_file(lab, project, host, use_engine):
    engine = use_engine("docker with toolkit")
    host.install(A5000, A5000)
    result = lab[1](launch=in_a_box(project, lab[0]("labs/genesis-27b.compose.yaml").model))
    assert (result.machine.name, result.identity["env.GENESIS_ENABLE_P4"]) == ("2x-nvidia-rtx-a5000", "1")
    assert (engine.folder / "granted").read_text() == f"NVIDIA_VISIBLE_DEVICES={uuid(0)},{uuid(1)}\n"

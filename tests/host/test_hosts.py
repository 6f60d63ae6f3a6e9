"""Choosing and sharing GPUs, through the real pynvml on a stand-in library, and on sysfs trees."""

import json
import os

import psutil
import pytest
from standins.hosts import GTX_1650, H100, RTX_3090, RYZEN, SPARK, TEGRA, THOR, TWO_B70S, uuid
from support import said

from pytest_vllmbench import Preset, VllmbenchError
from pytest_vllmbench.host import devices, visibility
from pytest_vllmbench.host.allocation import Choice, likely_machine
from pytest_vllmbench.host.locks import lease
from pytest_vllmbench.servers.container_spec import create_options
from pytest_vllmbench.servers.mounts import Mounts

FULL = {"memory": "24576 316 20000", "pids": os.getpid()}
BUSY_H100 = H100 | {"memory": "81559 479 70000", "pids": os.getpid()}


def chosen(**keys):
    return [sensor.gpu for sensor in Choice.of(Preset(**keys)).best()]


@pytest.mark.parametrize(
    ("cards", "keys", "taken"),
    [
        ([RTX_3090 | FULL, RTX_3090], {}, "1"),
        ([GTX_1650, RTX_3090], {}, "1"),
        ([RTX_3090 | {"pids": os.getpid(), "memory": "24576 316 200"}, RTX_3090], {}, "1"),
        ([BUSY_H100, H100] * 4, {"server": {"tensor-parallel-size": 4}}, "1,3,5,7"),
        ([GTX_1650, RTX_3090], {"hardware": {"gpu": "1650"}}, "0"),
    ],
    ids=["full", "small", "desktop", "eight", "named"],
)
def test_preflight_and_the_run_take_the_same_gpus(project, host, cli, cards, keys, taken):
    host.install(*cards)
    project.preset(**keys)
    (line,) = (line for line in cli("preflight", "p")[1].splitlines() if "it would take" in line)
    assert [word for word in line.split() if word.isdigit() and len(word) == 1] == taken.split(",")
    assert project.run("-k", "speed").ret == 0
    assert project.boots[0]["gpus"] == taken


@pytest.mark.parametrize(
    ("cards", "keys", "message"),
    [
        ([GTX_1650, RTX_3090 | FULL], {}, f"needs 22319; it is held by PROGRAM (pid {os.getpid()})"),
        ([BUSY_H100] * 5 + [H100] * 3, {"server": {"tensor-parallel-size": 4}}, "has 11080 MiB free"),
        ([RTX_3090], {"server": {"tensor-parallel-size": 2}}, "it needs 2 GPUs, and 1 can be used"),
        ([RTX_3090], {"hardware": {"max_power_w": 250}}, "may draw 350 W"),
        ([SPARK], {"hardware": {"memory_gb": 50_000}}, "it needs 1 x GPU of 50000 GB"),
        ([SPARK], {"server": {"gpu-memory-utilization": 0.999}}, "set server.gpu-memory-utilization under"),
        ([THOR], {"hardware": {"cool_below_c": 45}, "server": {"gpu-memory-utilization": 0.001}}, "no GPU here reports a temperature"),
        ([], {}, "Driver/library version mismatch"),
    ],
    ids=["small stand-in", "eight", "few", "power", "unified size", "unified memory", "cool", "mismatch"],
)  # fmt: skip
def test_what_the_run_refuses_preflight_fails_in_the_same_words(project, host, cli, cards, keys, message):
    # Read only now, since an xdist worker renames itself.
    message = message.replace("PROGRAM", os.path.basename(psutil.Process().cmdline()[0].split(" ")[0]))
    host.install(*cards, error=0 if cards else 18)
    project.preset(**keys, timeouts={"memory": 0.01})
    assert any(line.startswith("FAIL") and message in line for line in cli("preflight", "p")[1].splitlines())
    assert message in said(project.run("-k", "speed"))
    assert project.boots == []


def test_a_run_waits_for_the_gpu_that_has_room(project, host):
    host.install(RTX_3090 | FULL, RTX_3090)
    project.preset(timeouts={"memory": 0.01})
    other = lease([uuid(1)], 1, "another preset", 1, print)
    with project.start("pytest", "suites", "--preset=p", "-k", "speed") as run:
        next(line for line in run.stdout if "held by another preset" in line)
        other.release()
        run.communicate()
    assert (run.returncode, project.boots[0]["gpus"]) == (0, "1")


def test_memory_and_the_power_limit_are_read_after_before(project, host):
    host.install(RTX_3090 | FULL, RTX_3090 | FULL)
    before = [f"printf '24576 316 0' > {host.nvml}/1/memory", f"printf 250000 > {host.nvml}/1/limit_mw"]
    project.preset(before=before, hardware={"max_power_w": 250})
    project.suite(f"""
from pytest_vllmbench.host.locks import Lease

def test_only_its_own_gpu_stays_locked(vllm_bench):
    vllm_bench.throughput()
    assert Lease({[uuid(0), uuid(1)]}).devices == [{uuid(0)!r}]
""")
    project.record()
    assert (project.boots[0]["gpus"], project.baseline()["machine"]["facts"]["power_limit_w"]) == ("1", "250")


@pytest.mark.parametrize(("after", "free"), [([], [uuid(1)]), (["true"], [])])
def test_a_gpu_that_before_emptied_stays_locked_if_after_will_fill_it(project, host, after, free):
    host.install(RTX_3090 | FULL, RTX_3090 | FULL)
    project.preset(before=[f"printf '24576 316 0' > {host.nvml}/{n}/memory" for n in (0, 1)], after=after)
    project.suite(f"""
from pytest_vllmbench.host.locks import Lease

def test_locks(vllm_server):
    assert Lease({[uuid(0), uuid(1)]}).devices == {free}
""")
    project.run().assert_outcomes(passed=1)


def test_a_variable_alone_is_no_gpu(project, host, cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "it needs 1, and NVIDIA's driver is not loaded" in cli("preflight", "p")[1]
    host.install(RTX_3090)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "it needs 1, and CUDA_VISIBLE_DEVICES hides every GPU" in cli("preflight", "p")[1]


@pytest.mark.parametrize("told", ["by process", "as a whole"])
def test_an_idle_neighbour_marks_and_a_busy_one_voids(project, host, cli, background, told):
    desktop = background("sleep", "300")
    name = f"sleep (pid {desktop.pid})"
    host.install(
        RTX_3090 | {"pids": desktop.pid, "memory": "24576 316 260", "activity": f"{desktop.pid} 1", "busy": 1}
    )
    if told == "as a whole":
        (host.nvml / "0" / "activity").unlink()
    assert f"576 MiB in use, 1% busy; it runs {name}" in cli("preflight", "p")[1]
    project.record("-k", "speed")
    slow = project.run("-v", "-k", "speed", tpot=0.004)
    assert (slow.ret, f"gpu_neighbour: also on the GPU, and idle: {name}" in said(slow)) == (1, True)
    host.set(0, **{"activity": f"{desktop.pid} 60"} if told == "by process" else {"busy": 60})
    assert f"discarded: gpu_shared: others used 60% of the GPU: {name}" in said(project.run("-k", "speed"))


def test_the_servers_own_work_is_no_neighbours(project, host):
    host.install(RTX_3090)
    project.suite(f"""
import json, pathlib

def test_speed(vllm_bench):
    pid = json.loads(open("journal.jsonl").readline())["pid"]
    pathlib.Path("{host.nvml}/0/pids").write_text(str(pid))
    pathlib.Path("{host.nvml}/0/activity").write_text(f"{{pid}} 99")
    assert vllm_bench.throughput().findings == []
    pathlib.Path("{host.nvml}/0/activity").write_text(f"{{pid}} 60 1 39")
    assert [finding.code for finding in vllm_bench.throughput().findings] == ["gpu_shared"]
""")
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("outer", "own", "process", "container"),
    [
        ({"NVIDIA_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "1"}, {}, "3", [uuid(3)]),
        ({}, {"NVIDIA_VISIBLE_DEVICES": "2"}, "2", [uuid(2)]),
        ({}, {"NVIDIA_VISIBLE_DEVICES": "all"}, "0", [uuid(0)]),
        ({"NVIDIA_VISIBLE_DEVICES": "4,5,6,7"}, {}, "0", [uuid(0)]),  # in a container that has just those
        ({"CUDA_VISIBLE_DEVICES": uuid(2)[:12]}, {}, uuid(2), [uuid(2)]),
        ({"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, {}, uuid(1), [uuid(1)]),
        ({"CUDA_VISIBLE_DEVICES": ""}, {}, "", None),
    ],
)
def test_the_users_variables_are_obeyed(host, monkeypatch, tmp_path, outer, own, process, container):
    host.install(*[H100] * 4)
    for name, value in outer.items():
        monkeypatch.setenv(name, value)
    gpus = chosen(env=own)
    env = visibility.confined_to(gpus, outer | own)
    assert (env["CUDA_VISIBLE_DEVICES"], outer.get("CUDA_DEVICE_ORDER")) in [
        (process, None),
        (process, env.get("CUDA_DEVICE_ORDER")),
    ]
    options = create_options(Mounts(Preset(model="m", env=own, launch={"image": "i"}), tmp_path), gpus, 1)
    assert options.get("device_requests", [{"DeviceIDs": None}])[0]["DeviceIDs"] == container


def test_an_order_that_only_cuda_knows_is_never_guessed(host, monkeypatch):
    host.install(GTX_1650, RTX_3090)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    with pytest.raises(VllmbenchError, match="set it to PCI_BUS_ID, or name them"):
        chosen(env={"CUDA_VISIBLE_DEVICES": "0"})


def test_intels_cards_beside_a_ryzen(host, monkeypatch):
    host.add(RYZEN, TWO_B70S)
    assert [(s.gpu.name, s.gpu.power_limit_w, s.read().energy_j) for s in devices.discover()] == [
        ("Intel Arc Pro B70", 275, 5)
    ] * 2
    for selector, index, given in [
        ("level_zero:1", "1", {"ONEAPI_DEVICE_SELECTOR": "level_zero:1"}),
        ("level_zero:1,0", "1", {"ONEAPI_DEVICE_SELECTOR": "level_zero:*", "ZE_AFFINITY_MASK": "1"}),
    ]:
        monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", selector)
        (gpu,) = chosen()
        assert (gpu.index, visibility.confined_to([gpu], {"ONEAPI_DEVICE_SELECTOR": selector})) == (
            index,
            given,
        )


@pytest.mark.parametrize("where", ["preset", "shell"])
def test_a_mask_of_intels_picks_an_arc_beside_a_card_of_nvidias(host, monkeypatch, where):
    host.install(GTX_1650)
    host.add(TWO_B70S)
    assert [gpu.vendor for gpu in chosen()] == ["nvidia"]
    if where == "shell":
        monkeypatch.setenv("ZE_AFFINITY_MASK", "1")
    (gpu,) = chosen(env={"ZE_AFFINITY_MASK": "1"} if where == "preset" else {})
    assert (gpu.name, gpu.index) == ("Intel Arc Pro B70", "1")
    assert [sensor.gpu for sensor in devices.with_ids([gpu.id])] == [gpu]


def test_amds_cards_have_the_numbers_that_hip_gives_them(host):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    host.add({f"{nodes}/0/properties": "cpu_cores_count 16\nsimd_count 0\ndrm_render_minor 0\n"})
    for card, node, name in [(0, 10, "first by address"), (1, 2, "first for HIP")]:
        files = {
            "vendor": "0x1002",
            "product_name": name,
            "mem_info_vram_total": 24 << 30,
            "hwmon/hwmon0/power1_average": 1,
            f"drm/renderD{128 + card}/dev": "",
        }
        host.add({f"sys/class/drm/card{card}/device/{file}": text for file, text in files.items()})
        host.add({f"{nodes}/{node}/properties": f"simd_count 192\ndrm_render_minor {128 + card}\n"})
    assert [gpu.name for gpu in chosen(env={"HIP_VISIBLE_DEVICES": "0"})] == ["first for HIP"]


def test_an_integrated_gpu_counts_where_it_is_the_only_one(host):
    host.add(RYZEN)
    assert [sensor.gpu.vendor for sensor in devices.discover()] == ["amd"]


def test_a_thor_gets_the_runtime_and_its_power_mode_is_part_of_the_machine(host, tmp_path):
    host.install(THOR)
    host.add(TEGRA)
    preset = Preset(model="m", launch={"image": "i"})
    (sensor,) = Choice.of(preset).best()
    options = create_options(Mounts(preset, tmp_path), [sensor.gpu], 1)
    assert (options["runtime"], "device_requests" in options) == ("nvidia", False)
    assert (sensor.read().power_w, sensor.read().clock_mhz) == (30, 1575)
    before = likely_machine(preset, None)
    host.add({"var/lib/nvpmodel/status": "pmode:0000"})
    assert likely_machine(preset, None).changes_since(before) == ["power_mode: 1 -> 0"]
    assert likely_machine(preset, None).changes_since(before.former) == []


def test_a_baseline_under_a_cards_former_name_still_gates_and_moves_when_recorded(project, host, monkeypatch):
    monkeypatch.delenv("VLLMBENCH_MACHINE")
    host.add(TWO_B70S)
    project.record()
    new, old = (project.path / "baselines" / name for name in ("1x-intel-arc-pro-b70", "1x-intel-gpu-0xe223"))
    text = (new / "p.json").read_text()
    (new.rename(old) / "p.json").write_text(
        text.replace(new.name, old.name).replace("Intel Arc Pro B70", "INTEL GPU 0xe223")
    )
    assert (project.run(tpot=0.004).ret, project.latest.verdict) == (1, "regression")
    project.record("-k", "speed")
    assert len(json.loads((new / "p.json").read_text())["entries"]) == 3

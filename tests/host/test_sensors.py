from types import SimpleNamespace

import pytest
from standins.hosts import RTX_3090, THOR
from support import said, write_files

from pytest_vllmbench import ServerError
from pytest_vllmbench.host import devices, nvml, readiness
from pytest_vllmbench.host.gpu import Gpu, Reading
from pytest_vllmbench.host.locks import lease
from pytest_vllmbench.host.machine import local_machine
from pytest_vllmbench.host.window import Sample, Window

GIB = 1 << 30
CARD = "sys/class/drm/card0/"
AMD = {
    CARD + "device/vendor": "0x1002",
    CARD + "device/product_name": "Radeon",
    CARD + "device/mem_info_vram_total": 24 * GIB,
    CARD + "device/mem_info_vram_used": GIB,
    CARD + "device/hwmon/hwmon3/power1_average": 200_000_000,
    CARD + "device/hwmon/hwmon3/power1_cap": 300_000_000,
    CARD + "device/hwmon/hwmon3/temp1_input": 61_000,
    CARD + "device/hwmon/hwmon3/freq1_input": 2_400_000_000,
}
INTEL = {
    CARD + "device/vendor": "0x8086",
    CARD + "device/hwmon/hwmon1/energy1_input": 5_000_000,
    CARD + "device/tile0/gt0/freq0/act_freq": 2800,
    CARD + "device/tile0/gt0/freq0/throttle/reason_thermal": 1,
}
JETSON = {
    "sys/class/hwmon/hwmon1/name": "ina3221",
    "sys/class/hwmon/hwmon1/in1_label": "VDD_GPU",
    "sys/class/hwmon/hwmon1/in1_input": 20_000,
    "sys/class/hwmon/hwmon1/curr1_input": 1500,
}


@pytest.fixture(autouse=True)
def no_nvidia_driver(monkeypatch):
    monkeypatch.setattr(devices, "nvml_sensors", list)


def figures(*readings, idle=None):
    window = Window(Sample(0, readings[0]), idle)
    for second, gpus in enumerate(readings[1:], 1):
        window.add(Sample(second, gpus))
    return window.figures()


@pytest.mark.parametrize(
    ("files", "reading"),
    [
        (AMD, Reading(power_w=200, memory_mib=1024, temperature_c=61, clock_mhz=2400)),
        (INTEL, Reading(energy_j=5, clock_mhz=2800, throttled=True)),
        (JETSON, Reading(power_w=30)),
    ],
    ids=["amd", "intel", "jetson"],
)
def test_the_kernels_files_in_their_units(tmp_path, files, reading):
    write_files(tmp_path, files)
    assert [sensor.read() for sensor in devices.discover()] == [reading]


@pytest.mark.parametrize(
    "folder", ["device/tile0/gt0/freq0/throttle/", "gt/gt0/throttle_"], ids=["xe", "i915"]
)
@pytest.mark.parametrize(("reason", "held"), [("pl2", (True, False)), ("prochot", (False, True))])
def test_each_reason_that_holds_an_arc_down_is_seen(tmp_path, folder, reason, held):
    reasons = {
        f"{CARD}{folder}reason_{name}": int(name == reason) for name in ("pl1", "pl2", "thermal", "prochot")
    }
    write_files(tmp_path, {name: text for name, text in INTEL.items() if "reason" not in name} | reasons)
    reading = devices.discover()[0].read()
    assert (reading.power_capped, reading.throttled) == held


def test_nvml_in_its_units_and_absent_where_it_is_not_supported(host):
    host.install(
        RTX_3090 | {"reasons": 4, "energy_mj": 12_500, "pids": "7 8", "activity": "7 40", "busy": 41}, THOR
    )
    card, bare = nvml.nvml_sensors()
    assert (card.gpu.memory_mib, card.gpu.reserved_mib, card.gpu.power_limit_w) == (24576, 316, 350)
    assert card.read() == Reading(12.5, 249.6, 316, 40, 1620, True, False, frozenset([7, 8]), 0.41, {7: 0.4})
    assert bare.read() == Reading()


def test_the_energy_counter_is_preferred_and_a_wrap_costs_nothing():
    assert figures(*([Reading(energy_j=joules, power_w=1)] for joules in (0, 100, 200)))["energy_j"] == 200
    wrapped = figures(*([Reading(energy_j=joules)] for joules in (4000, 4100, 4200, 4, 104)))
    assert (wrapped["energy_j"], wrapped["power_w"]) == (400, 100)


def test_a_missing_sensor_is_absent_and_never_zero():
    assert figures([Reading()], [Reading()]) == {"duration_s": 1}
    assert "energy_j" not in figures(*[[Reading(power_w=50), Reading()]] * 2)


def test_peaks_and_shares():
    found = figures(
        [Reading(power_w=100, memory_mib=600, power_capped=False, clock_mhz=1000)],
        [Reading(power_w=300, memory_mib=2500, power_capped=True, clock_mhz=2000)],
        idle=500,
    )
    wanted = {
        "energy_j": 200,
        "peak_power_w": 300,
        "vram_peak_mib": 2000,
        "power_capped_share": 0.5,
        "clock_mhz": 1500,
    }
    assert wanted.items() <= found.items()


def test_a_boot_waits_for_memory_and_then_blames_its_holder():
    used = [20_000, 20_000, 100]
    gpu = Gpu("nvidia", "0", "a", "A", memory_mib=24_000)
    draining = SimpleNamespace(gpu=gpu, read=lambda: Reading(memory_mib=used.pop(0) if used else 0))
    readiness.wait(lambda: readiness.short_of_memory(draining, 0.9), 5, "timeouts.memory", print)
    assert used == []
    stuck = SimpleNamespace(
        gpu=gpu, read=lambda: Reading(memory_mib=20_000, temperature_c=70, pids=frozenset([1 << 30]))
    )
    with pytest.raises(
        ServerError, match=r"4000 MiB free, and the server needs 20700; it is held by pid \d+"
    ):
        readiness.wait(lambda: readiness.short_of_memory(stuck, 0.9), 0.05, "timeouts.memory", print)
    assert readiness.too_warm([stuck], 45) == "a GPU is at 70 C, not below 45"


def test_the_drivers_own_memory_does_not_hold_up_a_boot():
    gpu = Gpu("nvidia", "0", "a", "A", memory_mib=24_564)
    assert not readiness.short_of_memory(SimpleNamespace(gpu=gpu, read=lambda: Reading(memory_mib=600)), 0.98)


def test_a_lease_takes_all_its_devices_or_none():
    first = lease(["0", "1"], 1, "first", 1, print)
    with pytest.raises(ServerError, match="waiting for 0, held by first"):
        lease(["0", "1"], 2, "second", 0.01, print)
    assert lease(["0", "1"], 1, "third", 1, print).devices == ["1"]
    first.release()


def test_a_machine_is_its_exact_gpus_and_their_power_limit():
    machine = local_machine(
        [Gpu("nvidia", str(n), str(n), "NVIDIA H100 NVL", 95_830, 400) for n in range(2)], None
    )
    assert (machine.name, machine.facts["gpu_count"], machine.facts["power_limit_w"]) == (
        "2x-nvidia-h100-nvl",
        "2",
        "400",
    )
    assert local_machine([], "Lab 3").name == "lab-3"


def test_sensor_figures_are_metrics_like_any_other(project, tmp_path):
    if nvml.nvml_sensors():
        pytest.skip("a real NVIDIA GPU would hide the card that this test writes")
    write_files(tmp_path, AMD)
    project.preset(expect={"tokens_per_joule": ">= 1000"})
    assert "tokens_per_joule is" in said(project.run("-k", "speed"))
    assert {
        "boot",
        "warm-up of test_suite.py::test_speed",
        "test_suite.py::test_speed",
    } == project.latest.telemetry.keys()
    assert project.latest.telemetry["boot"]["power_w"] == pytest.approx(200)
    write_files(tmp_path, {CARD + "gt/gt0/throttle_reason_thermal": 1})
    assert "speed: its numbers were discarded: throttled" in said(project.run("-k", "speed"))

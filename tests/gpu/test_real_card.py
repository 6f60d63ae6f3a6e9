"""The sensors, the chooser and the lock on a real NVIDIA GPU, under a load that PyTorch makes.

Run `pytest tests/gpu -s` on an idle card. It takes about a minute, and prints what it saw.
"""

import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from statistics import fmean

import pytest
from support import USERS_ENV

from pytest_vllmbench import Preset
from pytest_vllmbench.gate.validity import neighbour_flaws
from pytest_vllmbench.host import devices, readiness, visibility
from pytest_vllmbench.host.allocation import Choice
from pytest_vllmbench.host.locks import Lease
from pytest_vllmbench.host.sampler import Sampler
from pytest_vllmbench.servers.reservation import Reservation
from pytest_vllmbench.servers.resources import Resources, Site

pytestmark = pytest.mark.gpu
HELD_MIB = 1024
SECONDS = 10
LOAD = """
import sys, torch
held = torch.zeros(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
square = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
print(torch.cuda.get_device_properties(0).uuid, flush=True)
while True:
    for _ in range(50):
        square @ square
    torch.cuda.synchronize()
"""
MOST_OF_THE_CARD = Preset(name="p", server={"gpu-memory-utilization": 0.7})


@pytest.fixture
def card(monkeypatch):
    """The one that a run would take, among those that the user's variables allow."""
    monkeypatch.delenv("VLLMBENCH_SYSFS")
    for name in visibility.NAMES & USERS_ENV.keys():
        monkeypatch.setenv(name, USERS_ENV[name])
    if not (shutil.which("nvidia-smi") and devices.discover() and Choice.of(Preset()).best()):
        pytest.skip("there is no NVIDIA GPU here")
    if not find_spec("torch"):
        pytest.skip("PyTorch is not installed")
    (sensor,) = Choice.of(Preset()).best()
    print(f"\n{sensor.gpu!r}")
    return sensor


@pytest.fixture
def load(background):
    def start(sensor, mib=HELD_MIB):
        env = visibility.confined_to([sensor.gpu], os.environ)
        process = background(sys.executable, "-c", LOAD, mib, env=env, stdout=subprocess.PIPE, text=True)
        process.uuid = process.stdout.readline().strip()
        assert process.uuid, "PyTorch could not use the GPU"
        time.sleep(2)  # the driver's figures trail
        return process

    return start


def nvidia_smi(sensor, *fields):
    """Each figure, or None where it has none."""
    query = [f"--id={sensor.gpu.index}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    words = subprocess.check_output(["nvidia-smi", *query], text=True).split(",")
    return [None if "[" in word else float(word) for word in words]


def test_the_sensors_agree_with_nvidia_smi(card, load, cleanup):
    sampler = Sampler([card.gpu.id], measure_idle=True)
    cleanup.callback(sampler.close)
    with sampler.window():  # by its end, the idle memory has been read
        (idle_mib,) = nvidia_smi(card, "memory.used")
    sampler.follow(load(card).pid)
    rows, deadline = [], time.monotonic() + SECONDS
    with sampler.window() as ours:
        while time.monotonic() < deadline:
            rows.append(nvidia_smi(card, "power.draw", "clocks.sm", "temperature.gpu", "memory.used"))
            time.sleep(0.5)
    power, clock, heat, memory = ([] if None in column else column for column in zip(*rows, strict=True))
    theirs = {
        "power_w": power and pytest.approx(fmean(power), rel=0.15),
        "energy_j": power and pytest.approx(fmean(power) * ours["duration_s"], rel=0.15),
        "clock_mhz": clock and pytest.approx(fmean(clock), rel=0.1),
        "temperature_c": heat and pytest.approx(max(heat), abs=3),
        "vram_peak_mib": memory and pytest.approx(max(memory) - idle_mib, abs=128),
    }
    theirs = {name: value for name, value in theirs.items() if value != []}
    print(f"ours: {ours}\nnvidia-smi: {theirs}")
    if not theirs:
        pytest.skip("nvidia-smi gives no figures for this GPU")
    assert {name: ours.get(name) for name in theirs} == theirs
    assert not memory or ours["vram_peak_mib"] >= HELD_MIB


def test_the_card_that_is_locked_is_the_one_that_cuda_uses(card, load, tmp_path):
    resources = Resources("p", Site(tmp_path, print), tmp_path / "log")
    with resources.cleanup:
        Reservation(Preset(name="p", server={"gpu-memory-utilization": 0.1}), resources, None).settle()
        (taken,) = resources.gpus
        assert taken.gpu.id.endswith(load(taken).uuid)
        assert "held by preset p" in Lease([taken.gpu.id]).obstacle
    assert Lease([taken.gpu.id]).devices == [taken.gpu.id]


def test_a_card_that_is_half_full_is_passed_over_or_named(card, load):
    if card.gpu.unified:
        pytest.skip("its memory is the host's, which this test will not fill")
    assert not Choice.of(MOST_OF_THE_CARD).shortage(card), "the card must be idle"
    load(card, int(card.gpu.memory_mib / 2))
    choice = Choice.of(MOST_OF_THE_CARD)
    print(shortage := choice.shortage(card))
    assert "MiB free" in shortage
    if any(not choice.shortage(other) for other in choice.candidates):
        assert choice.best()[0].gpu.id != card.gpu.id


def test_a_busy_neighbour_voids_a_number(card, load, cleanup):
    load(card)
    if not card.read().pids:
        pytest.skip("the driver lists no processes here, as in some containers and on WSL")
    sampler = Sampler([card.gpu.id], measure_idle=True)
    cleanup.callback(sampler.close)
    with sampler.window():
        time.sleep(3)
    flaws = list(neighbour_flaws([sampler.neighbours], lambda: readiness.idle_load([card])))
    print(flaws)
    assert [code for code, _ in flaws] == ["gpu_shared"]

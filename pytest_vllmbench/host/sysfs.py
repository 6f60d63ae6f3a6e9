"""AMD, Intel and Jetson GPUs, through the kernel's files.

hwmon's units are microwatts, microjoules, millidegrees, hertz, millivolts and milliamperes.
"""

import re
from pathlib import Path

from ..files import MIB
from .gpu import Gpu, Reading, Sensor

_VENDORS = {"0x1002": "amd", "0x8086": "intel"}
# The kernel has no names for Intel's cards. The system's own list would differ from host to host.
_INTEL_NAMES = {
    "0xe223": "Intel Arc Pro B70",
    "0xe211": "Intel Arc Pro B60",
    "0xe212": "Intel Arc Pro B50",
    "0xe20b": "Intel Arc B580",
    "0xe20c": "Intel Arc B570",
    "0x56a0": "Intel Arc A770",
}
# Limits of power and current, which a card under full load meets by design. All other reasons are heat or a brake.
_POWER_LIMIT = re.compile(r"pl\d|iccmax|vr_tdc|fastvmode")
_JETSON_GPU_RAIL = re.compile(r"VDD_(CPU_)?GPU")


def _text(folder: Path, *patterns: str) -> str | None:
    for pattern in patterns:
        for path in sorted(folder.glob(pattern)):
            try:
                return path.read_text(errors="replace").strip("\0\n ")
            except OSError:  # a sleeping card answers with an error
                continue
    return None


def _number(folder: Path, divisor: float, *patterns: str) -> float | None:
    try:
        return float(_text(folder, *patterns) or "") / divisor
    except ValueError:
        return None


def _throttle_reasons(card: Path) -> dict[str, bool]:
    """Reads each reason that Intel's xe or i915 driver has for holding the clock down."""
    found: dict[str, bool] = {}
    for pattern in ("device/tile*/gt*/freq0/throttle/reason_*", "gt/gt*/throttle_reason_*"):
        for path in card.glob(pattern):
            reason, value = path.name.rpartition("reason_")[2], _number(path.parent, 1, path.name)
            if value is not None and reason != "status":  # that is i915's word for any of them
                found[reason] = found.get(reason, False) or bool(value)
    return found


class CardSensor:
    """An AMD or Intel card, read through sysfs."""

    def __init__(self, card: Path, vendor: str, index: int, kernel: str | None) -> None:
        self._card = card
        device = card / "device"
        code = _text(device, "device")
        plain_name = _text(device, "product_name") or f"{vendor.upper()} GPU {code}"
        known_name = _INTEL_NAMES.get(code or "") if vendor == "intel" else None
        self.gpu = Gpu(
            vendor=vendor,
            index=str(index),
            id=f"{vendor}-{device.resolve().name if device.is_symlink() else card.name}",
            name=known_name or plain_name,
            memory_mib=_number(device, MIB, "mem_info_vram_total"),
            power_limit_w=_number(device, 1e6, "hwmon/*/power1_cap", "hwmon/*/power1_max"),
            driver=kernel,
            former_name=known_name and plain_name,
        )

    def read(self) -> Reading:
        card, device = self._card, self._card / "device"
        xe, reasons = "device/tile0/gt0/freq0", _throttle_reasons(card)
        capped = [is_on for reason, is_on in reasons.items() if _POWER_LIMIT.search(reason)]
        throttled = [is_on for reason, is_on in reasons.items() if not _POWER_LIMIT.search(reason)]
        clock = _number(device, 1e6, "hwmon/*/freq1_input")
        return Reading(
            energy_j=_number(device, 1e6, "hwmon/*/energy1_input", "hwmon/*/energy2_input"),
            power_w=_number(device, 1e6, "hwmon/*/power1_average", "hwmon/*/power1_input"),
            memory_mib=_number(device, MIB, "mem_info_vram_used"),
            temperature_c=_number(device, 1e3, "hwmon/*/temp1_input", "hwmon/*/temp2_input"),
            clock_mhz=clock if clock is not None else _number(card, 1, f"{xe}/act_freq", "gt_act_freq_mhz"),
            power_capped=any(capped) if capped else None,
            throttled=any(throttled) if throttled else None,
        )


class JetsonSensor:
    """The INA3221 rail that feeds the GPU. On some modules it feeds the CPU or the SoC too."""

    def __init__(self, root: Path, label: Path) -> None:
        self._root, self._monitor = root, label.parent
        self._channel = label.name.removeprefix("in").removesuffix("_label")
        zones = root.glob("class/thermal/thermal_zone*")
        self._zone = next(
            (zone for zone in zones if (_text(zone, "type") or "").lower().startswith("gpu")), None
        )
        self.gpu = Gpu(
            "jetson", "0", "jetson", _text(root, "firmware/devicetree/base/model") or "NVIDIA Jetson"
        )

    def read(self) -> Reading:
        volts = _number(self._monitor, 1e3, f"in{self._channel}_input")
        amperes = _number(self._monitor, 1e3, f"curr{self._channel}_input")
        return Reading(
            power_w=None if volts is None or amperes is None else volts * amperes,
            temperature_c=_number(self._zone, 1e3, "temp") if self._zone else None,
            clock_mhz=_number(self._root, 1e6, "class/devfreq/*gpu*/cur_freq"),
        )


def jetson_sensors(root: Path) -> list[Sensor]:
    for label in sorted(root.glob("class/hwmon/*/in*_label")):
        if _text(label.parent, "name") == "ina3221" and _JETSON_GPU_RAIL.match(
            _text(label.parent, label.name) or ""
        ):
            return [JetsonSensor(root, label)]
    return []


def is_tegra(root: Path) -> bool:
    compatible = _text(root, "firmware/devicetree/base/compatible") or ""
    return "nvidia,tegra" in compatible or (root.parent / "etc/nv_tegra_release").exists()


def power_mode(root: Path) -> str | None:
    """The number of a Jetson's nvpmodel mode."""
    found = re.search(r"pmode:(\d+)", _text(root.parent, "var/lib/nvpmodel/status") or "")
    return str(int(found[1])) if found else None


def _is_integrated(card: Path) -> bool:
    """Of AMD's, only those have a northbridge voltage, or so little memory."""
    labels = (_text(label.parent, label.name) for label in card.glob("device/hwmon/*/in*_label"))
    memory_mib = _number(card, MIB, "device/mem_info_vram_total")
    return "vddnb" in labels or (memory_mib is not None and memory_mib < 1024)


def _in_hip_order(root: Path, cards: list[Path]) -> list[tuple[int, Path]]:
    """Numbers AMD's cards as HIP does: by their KFD nodes, which need not be in PCI order."""
    nodes = sorted(root.glob("class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name))
    described = [dict(re.findall(r"(\w+) (\d+)", _text(node, "properties") or "")) for node in nodes]
    gpus = [node for node in described if int(node.get("simd_count", 0))]
    numbered = [
        (number, card)
        for number, node in enumerate(gpus)
        for card in cards
        if (card / "device" / "drm" / f"renderD{node.get('drm_render_minor')}").exists()
    ]
    return numbered or list(enumerate(cards))


def card_sensors(root: Path, kernel: str | None, maker: str | None = None) -> list[Sensor]:
    """One maker's cards; an integrated GPU only where there is no other. Intel's has no hwmon."""
    cards = [card for card in root.glob("class/drm/card*") if re.fullmatch(r"card\d+", card.name)]
    cards.sort(key=lambda card: str((card / "device").resolve()))
    cards = [card for card in cards if any(card.glob("device/hwmon/*"))]
    for integrated in (False, True):
        for code, vendor in _VENDORS.items():
            of_vendor = [
                card for card in cards if _text(card, "device/vendor") == code and maker in (None, vendor)
            ]
            own = _in_hip_order(root, of_vendor) if vendor == "amd" else list(enumerate(of_vendor))
            if wanted := [(index, card) for index, card in own if _is_integrated(card) == integrated]:
                return [CardSensor(card, vendor, index, kernel) for index, card in wanted]
    return []

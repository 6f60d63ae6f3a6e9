"""GPU hosts, by the figures in public dumps of nvidia-smi and sysfs."""

from support import write_files

_DISCRETE = {"pids": "", "activity": "", "busy": 0, "reasons": 0, "temperature": 40}
RTX_3090 = _DISCRETE | {"name": "NVIDIA GeForce RTX 3090", "memory": "24576 316 0", "limit_mw": 350_000, "power_mw": 249_600, "clock": 1620}  # fmt: skip
GTX_1650 = _DISCRETE | {"name": "NVIDIA GeForce GTX 1650", "memory": "4096 190 0", "limit_mw": 75_000}
A5000 = _DISCRETE | {
    "name": "NVIDIA RTX A5000",
    "memory": "24564 320 0",
    "limit_mw": 230_000,
    "power_mw": 200_000,
}
H100 = _DISCRETE | {"name": "NVIDIA H100 80GB HBM3", "memory": "81559 479 0", "limit_mw": 700_000}
SPARK = {"name": "NVIDIA GB10", "pids": "", "power_mw": 40_000, "temperature": 50, "clock": 2400}
THOR = {"name": "NVIDIA Thor"}  # driver 580 gives nothing else

TEGRA = {
    "sys/firmware/devicetree/base/compatible": "nvidia,p4071-0000+p3834-0008\0nvidia,tegra264\0",
    "sys/class/hwmon/hwmon1/name": "ina3221",
    "sys/class/hwmon/hwmon1/in1_label": "VDD_GPU",
    "sys/class/hwmon/hwmon1/in1_input": 20_000,
    "sys/class/hwmon/hwmon1/curr1_input": 1500,
    "sys/class/devfreq/gpu-gpc-0/cur_freq": 1_575_000_000,
    "var/lib/nvpmodel/status": "pmode:0001\n",
}
RYZEN = {
    "sys/class/drm/card0/device/vendor": "0x1002",
    "sys/class/drm/card0/device/device": "0x164e",
    "sys/class/drm/card0/device/mem_info_vram_total": 512 << 20,
    "sys/class/drm/card0/device/hwmon/hwmon0/in1_label": "vddnb",
}
TWO_B70S = {
    f"sys/class/drm/card{number}/device/{name}": value
    for number in (1, 2)
    for name, value in {
        "vendor": "0x8086",
        "device": "0xe223",
        f"hwmon/hwmon{number}/energy1_input": 5_000_000,
        f"hwmon/hwmon{number}/energy2_input": 3_000_000,
        f"hwmon/hwmon{number}/power1_cap": 275_000_000,
    }.items()
}


def uuid(index):
    return f"GPU-{index}{'0' * 7}-1111-2222-3333-444444444444"


class Host:
    """Its files are under `root`, which stands for /."""

    def __init__(self, root):
        self.root, self.nvml = root, root / "nvml"

    def install(self, *cards, error=0):
        self.set(-1, error=error, count=len(cards), driver="580.95.05", cuda=13000)
        for index, card in enumerate(cards):
            self.set(index, uuid=uuid(index), **card)

    def set(self, index, **values):
        write_files(self.nvml / str(index), values)

    def add(self, *trees):
        for tree in trees:
            write_files(self.root, tree)

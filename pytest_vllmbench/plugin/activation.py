"""Reading the options, and registering the plugin's stateful halves."""

import gc
import os
from pathlib import Path

import msgspec
import pytest

from ..errors import InputError
from ..gate.baseline import read_baselines
from ..presets.library import Library, require_model
from ..presets.schema import Preset
from ..records.results import Mode
from ..records.store import Store, new_id
from ..redact import printable, scrub
from . import RUNNER
from .briefing import Briefing
from .controller import Controller
from .interrupts import Interrupts
from .runner import Runner


def _mode(config: pytest.Config) -> Mode:
    modes: tuple[Mode, ...] = ("update", "extend", "measure")
    chosen = [mode for mode in modes if config.getoption(f"vllmbench_{mode}")]
    if len(chosen) > 1:
        raise InputError(f"--vllmbench-{chosen[0]} and --vllmbench-{chosen[1]} exclude each other; pass one")
    return chosen[0] if chosen else "gate"


def _folder(config: pytest.Config, name: str) -> Path:
    return config.rootpath / str(config.getini(f"vllmbench_{name}"))


def _controller(config: pytest.Config) -> Controller:
    library, store = Library(_folder(config, "presets")), Store(_folder(config, "results"))
    names = [name.strip() for given in config.getoption("vllmbench_preset") for name in given.split(",")]
    loaded = [library.load(name, config.getoption("vllmbench_set") or []) for name in names]
    selected = {preset.name: preset for preset in loaded}
    others: dict[str, Preset] = {}
    for preset in loaded:
        require_model(preset)
        named = (preset.gate.reference, preset.quality.reference, preset.quality.judge)
        others |= {name: library.load(name) for name in named if name}
    mode, strict, run_id = _mode(config), config.getoption("vllmbench_strict"), new_id()
    baselines = _folder(config, "baselines")
    briefing = Briefing(
        run_id=run_id,
        mode=mode,
        recording=mode in ("update", "extend") or config.getoption("vllmbench_measure") == "full",
        strict=strict,
        needs_baseline=strict or os.environ.get("CI", "").lower() not in ("", "0", "false"),
        selected=list(selected),
        presets={
            name: preset.model_dump(exclude_defaults=True) for name, preset in (others | selected).items()
        },
        baselines={
            name: read_baselines(baselines, preset.name) for name, preset in (others | selected).items()
        },
        suites=os.path.relpath(library.folder.parent, config.rootpath),
        machine_label=config.getoption("vllmbench_machine") or os.environ.get("VLLMBENCH_MACHINE") or None,
        run_folder=str(store.run_folder(run_id)),
    )
    paths = {preset.name: library.find(name) for name, preset in zip(names, loaded, strict=True)}
    return Controller(config, briefing, selected, paths, library.hosts(), store, baselines)


def activate(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):
        briefing = msgspec.json.decode(config.workerinput["vllmbench"], type=Briefing)
    else:
        try:
            controller = _controller(config)
        except InputError as error:
            raise pytest.UsageError(printable(scrub(str(error)))) from None
        config.pluginmanager.register(controller, "vllmbench-controller")
        briefing = controller.briefing
    runner = Runner(config, briefing)
    config.pluginmanager.register(runner, RUNNER)
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Interrupts(runner.is_stopping), "vllmbench-interrupts")
    gc.freeze()  # what was imported stays anyway; no later collection needs to walk it

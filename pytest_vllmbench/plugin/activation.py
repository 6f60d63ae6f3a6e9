"""Reading the options, and registering the plugin's stateful halves."""

import copy
import gc
import inspect
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec
import pytest

from ..errors import InputError
from ..files import require_writable
from ..gate.baseline import read_baseline, read_baselines
from ..gate.decision import Policy
from ..gate.history import series_in
from ..presets.changes import plain, stack, with_overrides
from ..presets.layer import canonical, validate
from ..presets.library import Library, require_model
from ..presets.lint import dropped_by_vllm, lint
from ..presets.rules import rules_of
from ..presets.schema import BINDING, Preset
from ..presets.secrets import remember_secrets
from ..records.inquiry import Errand
from ..records.results import Mode
from ..records.schedule import parse_duration
from ..records.store import Store, new_id, preset_folder
from ..records.verdicts import Verdict
from ..redact import printable, scrub
from ..servers.finding import other_hosts
from . import COLLECTOR, RUNNER, commands, timings
from .collector import Collector
from .controller import Controller, Selected
from .discretion import Discretion
from .interrupts import Interrupts
from .messages import WorkerInput
from .pull_request import PullRequest
from .runner import Runner
from .selection import Selection

_ALL = "all"
_STORED = "stored"
_MODIFY = "pytest_vllmbench_modify_preset"


def _mode(config: pytest.Config) -> Mode:
    modes: tuple[Mode, ...] = ("update", "extend", "measure")
    chosen = [mode for mode in modes if config.getoption(f"vllmbench_{mode}")]
    if len(chosen) > 1:
        raise InputError(f"--vllmbench-{chosen[0]} and --vllmbench-{chosen[1]} exclude each other; pass one")
    return chosen[0] if chosen else "gate"


def _folder(config: pytest.Config, name: str) -> Path:
    return config.rootpath / str(config.getini(f"vllmbench_{name}"))


def _policy(config: pytest.Config, mode: Mode) -> Policy:
    if mode == "gate":
        return Policy.of_gate(os.environ, config.getoption("vllmbench_strict"))
    return Policy(success=Verdict.MEASURED if mode == "measure" else Verdict.RECORDED)


def _through_hooks(config: pytest.Config, preset: Preset, overrides: Sequence[str] = ()) -> Preset:
    """The command line has the last word, or an experiment would not test its change."""
    unstated = {name: keys - getattr(preset, name).model_fields_set for name, keys in BINDING.items()}
    written = preset.model_dump(exclude={"name": True, **unstated})
    settings = copy.deepcopy(written)
    try:
        config.hook.pytest_vllmbench_modify_preset(name=preset.name, settings=settings, config=config)
    except (Exception, pytest.skip.Exception, pytest.fail.Exception) as error:
        raise InputError(f"preset {preset.name}: {_MODIFY} raised {error!r}") from None
    if settings == written:
        return preset
    where = f"preset {preset.name}, as {_MODIFY} left it"
    layers = [*with_overrides([canonical(plain(settings), where)], overrides), {"name": preset.name}]
    remember_secrets(changed := validate(Preset, stack(layers), where))
    return changed


class EarlyHooks:
    """Presets are settled before collection, and xdist's controller collects nothing."""

    def __init__(self, config: pytest.Config) -> None:
        self._known = set(config.pluginmanager.get_plugins())

    def pytest_plugin_registered(self, plugin: object, plugin_name: str) -> None:
        hooks = (_MODIFY, "pytest_vllmbench_decision")
        if (
            plugin not in self._known
            and inspect.ismodule(plugin)
            and any(hasattr(plugin, hook) for hook in hooks)
        ):
            raise pytest.UsageError(
                f"{plugin_name}: is loaded too late for {' and '.join(hooks)}; move them to the conftest.py "
                "in the rootdir, or in the folder that the command line names"
            )


def _preset_names(config: pytest.Config, library: Library, baselines: Path) -> list[str]:
    """Gives the presets that the user named. `all` stands for each that has a baseline."""
    names = [name.strip() for given in config.getoption("vllmbench_preset") for name in given.split(",")]
    if _ALL not in names or _ALL in library.names():
        return names
    recorded = [name for name in library.names() if any(baselines.glob(f"*/{preset_folder(name)}.json"))]
    if not recorded:
        raise InputError(
            f"--preset {_ALL}: no preset has a baseline in {baselines}; name one, or record it first"
        )
    return list(dict.fromkeys([*recorded, *(name for name in names if name != _ALL)]))


def _controller(config: pytest.Config) -> Controller:
    library, store = Library(_folder(config, "presets")), Store(_folder(config, "results"))
    suites, baselines = os.path.relpath(library.folder.parent, config.rootpath), _folder(config, "baselines")
    selected: dict[str, Selected] = {}
    presets: dict[str, Preset] = {}
    written_rules, run_id = {}, new_id()
    request = PullRequest.of(config, baselines, _mode(config))
    names = _preset_names(config, library, baselines)
    for given in names:
        written = library.load(given, config.getoption("vllmbench_set") or [])
        bound = request.bound(written, library, given) if request else written
        # Its settings are in it already, and would undo the base branch's rules.
        settings = config.getoption("vllmbench_set") if bound is written else None
        require_model(preset := _through_hooks(config, bound, settings or []))
        findings = lint(preset) + dropped_by_vllm(library.find(given))
        recording = commands.recording(config, given, preset, suites, run_id, len(names) > 1)
        selected[preset.name] = Selected(
            preset, written, findings, recording, commands.invocation(config, given, suites)
        )
        written_rules[preset.name] = rules_of(library.load(given))
        named = (preset.gate.reference, preset.quality.reference, preset.quality.judge)
        presets |= {name: _through_hooks(config, library.load(name)) for name in named if name}
    presets |= {name: found.preset for name, found in selected.items()}
    mode, against = _mode(config), config.getoption("vllmbench_against")
    if against and (mode != "measure" or not (against == _STORED or os.path.exists(against))):
        raise InputError(
            f"--vllmbench-against needs --vllmbench-measure, and the path of a baseline or `{_STORED}`"
        )
    if config.getoption("vllmbench_prune") and mode not in ("update", "extend"):
        raise InputError("--vllmbench-prune needs --vllmbench-update; with record, give it --prune")
    if (budget := config.getoption("vllmbench_budget")) is not None and mode in ("update", "extend"):
        record = next(iter(selected.values())).commands.record
        raise InputError(
            f"--vllmbench-budget would leave holes in a baseline; use `{record}`, which has a --budget of its own"
        )
    for setting, folder in [
        ("results", store.folder),
        *[("baselines", baselines)] * (mode in ("update", "extend")),
    ]:
        try:
            if not config.getoption("collectonly"):
                require_writable(folder)
        except InputError as error:
            raise InputError(f"{error}; name another folder with -o vllmbench_{setting}=FOLDER") from None
    history = store.recent_history()
    earlier = history if mode == "gate" else []
    label = config.getoption("vllmbench_machine") or os.environ.get("VLLMBENCH_MACHINE") or None
    timed = config.getoption("vllmbench_times")
    errand = config.getoption("vllmbench_errand")
    orders = WorkerInput(
        run_id=run_id,
        mode=mode,
        full_rounds=mode in ("update", "extend") or config.getoption("vllmbench_measure") == "full",
        policy=_policy(config, mode),
        selected=list(selected),
        presets={name: preset.stated for name, preset in presets.items()},
        written_rules=written_rules,
        baselines={
            name: request.baselines(preset.name) if request else read_baselines(baselines, preset.name)
            for name, preset in presets.items()
        },
        against=read_baseline(Path(against)) if against and against != _STORED else None,
        against_stored=against == _STORED or mode == "extend",
        selection=Selection.on_the_command_line(config),
        suites=suites,
        machine_label=label,
        run_folder=str(store.run_folder(run_id)),
        kept_folder=str(store.kept),
        hosts={name: host.model_dump() for name, host in other_hosts(library.hosts()).items()},
        histories={name: series_in(earlier, name) for name in selected},
        budget=None if budget is None else parse_duration(budget, "--vllmbench-budget"),
        keeps_sizes=config.getoption("vllmbench_keep_sizes"),
        named_timings={r.name: timings.of_run(r) for r in store.load(timed).presets} if timed else {},
        other_timings={
            name: timings.from_elsewhere(presets[name], store, history, baselines, label) for name in selected
        },
        errand=msgspec.json.decode(Path(errand).read_bytes(), type=Errand) if errand else None,
    )
    return Controller(config, orders, selected, library.hosts(), store, baselines, request)


def activate(config: pytest.Config) -> None:
    register, is_worker = config.pluginmanager.register, hasattr(config, "workerinput")
    if is_worker:
        orders = msgspec.json.decode(config.workerinput["vllmbench"], type=WorkerInput)  # type: ignore[attr-defined]
    else:
        try:
            controller = _controller(config)
        except InputError as error:
            raise pytest.UsageError(printable(scrub(str(error)))) from None
        register(controller, "vllmbench-controller")
        orders = controller.orders
    register(EarlyHooks(config), "vllmbench-early-hooks")
    register(Discretion(config), "vllmbench-discretion")
    register(collector := Collector(config, orders), COLLECTOR)
    register(runner := Runner(config, orders, collector), RUNNER)
    register(runner.confirmer, "vllmbench-confirmer")
    register(runner.display, "vllmbench-display")
    if not is_worker:
        register(Interrupts(runner.pool.is_stopping), "vllmbench-interrupts")
    gc.freeze()  # what was imported stays anyway; no later collection needs to walk it

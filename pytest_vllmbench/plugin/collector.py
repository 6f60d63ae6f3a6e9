"""Collection: a test for each preset, their order, and a census of what was left out."""

from collections.abc import Generator
from contextlib import suppress

import pytest

from ..errors import InputError
from ..presets.schema import Preset
from ..presets.secrets import remember_secrets
from ..records.results import owner_of
from . import collection
from .messages import Census, WorkerInput
from .selection import Selection
from .variants import Variant, variant_of, with_gate_markers

_VARIANT = pytest.StashKey[Variant]()


class Collector:
    """Knows each test's key and preset."""

    def __init__(self, config: pytest.Config, orders: WorkerInput) -> None:
        self._config, self._orders = config, orders
        self.presets = {name: Preset.model_validate(data) for name, data in orders.presets.items()}
        for preset in self.presets.values():
            remember_secrets(preset)
        self.census: Census = {}
        self._collected: list[pytest.Item] = []
        baselines = (found for by_machine in orders.baselines.values() for found in by_machine.values())
        self._recorded = {owner_of(key) for baseline in baselines for key in baseline.entries}

    def key(self, item: pytest.Item) -> str:
        key = collection.key_of(
            item, collection.preset_of(item) or "", self._config.rootpath / self._orders.suites
        )
        # Behind a symbolic link, 0.1.0 kept the suites' folder in its keys.
        longer = f"{self._orders.suites}/{key}"
        return longer if longer in self._recorded and key not in self._recorded else key

    def variant(self, item: pytest.Item) -> Variant:
        if _VARIANT not in item.stash:
            item.stash[_VARIANT] = variant_of(item, self.presets[collection.preset_of(item) or ""])
        return item.stash[_VARIANT]

    def may_confirm(self, item: pytest.Item) -> bool:
        with suppress(InputError):  # the test's setup will say what is wrong with its marker
            if collection.preset_of(item) in self._orders.selected:
                return self._orders.policy.confirms(with_gate_markers(item, self.variant(item).preset).gate)
        return False

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "vllm_preset" in metafunc.fixturenames:
            collection.parametrise(metafunc, [self.presets[name] for name in self._orders.selected])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        written = {item: position for position, item in enumerate(items)}
        yield
        self._collected = list(written)  # only now, since a bad -k ends the run above
        if errand := self._orders.errand:
            items[:] = [
                item for item in items if collection.preset_of(item) and self.key(item) == errand.test
            ]
        collection.order(items, self._orders.selected, written, lambda item: self.variant(item).label)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        own, selected = self._orders.selection, set(session.items)
        configured = Selection.of(self._config.option, self._config.invocation_params.dir)
        self.census = {name: {} for name in self._orders.selected}
        for item in self._collected:
            if (tests := self.census.get(collection.preset_of(item) or "")) is None:
                continue
            if item in selected:
                tests[self.key(item)] = "selected"
            else:
                by_choice = (
                    self._orders.errand
                    or own.declines(item)
                    or ((own.shard or own.remembered) and not configured.declines(item))
                )
                tests[self.key(item)] = "declined" if by_choice else "dropped"
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["vllmbench"] = self.census

"""An xdist scheduler that gives all of a preset's tests to one worker, on the right host.

It implements xdist's Scheduling protocol outright: the stock schedulers know nothing of hosts.
"""

from collections.abc import Sequence
from typing import Any

import pytest
from xdist.report import report_collection_diff
from xdist.workermanage import parse_tx_spec_config

from .collection import preset_in
from .placement import Placement

Node = Any


class PresetScheduler:
    """Hands out whole presets, and single tests that need no server."""

    def __init__(self, config: pytest.Config, placement: Placement) -> None:
        self.config = config  # other plugins read this from any scheduler
        self._placement = placement
        self._expected = len(parse_tx_spec_config(config))
        self._collections: dict[Node, list[str]] = {}
        self._pending: dict[Node, list[int]] = {}
        self._waiting: list[tuple[str | None, list[int]]] = []
        self.collection: list[str] | None = None

    @property
    def nodes(self) -> list[Node]:
        return list(self._pending)

    @property
    def collection_is_completed(self) -> bool:
        return len(self._collections) >= self._expected

    @property
    def tests_finished(self) -> bool:
        # A worker holds its last test back until it knows what comes next.
        return (
            self.collection_is_completed
            and not self._waiting
            and all(len(p) < 2 for p in self._pending.values())
        )

    @property
    def has_pending(self) -> bool:
        return bool(self._waiting) or any(self._pending.values())

    def add_node(self, node: Node) -> None:
        self._pending[node] = []

    def add_node_collection(self, node: Node, collection: Sequence[str], *_: object, **__: object) -> None:
        self._collections[node] = list(collection)

    def mark_test_complete(self, node: Node, item_index: int, duration: float = 0) -> None:
        self._pending[node].remove(item_index)
        self._feed(node)

    def mark_test_pending(self, item: str) -> None:
        self._queue([(self.collection or []).index(item)])

    def remove_pending_tests_from_node(self, node: Node, indices: Sequence[int]) -> None:
        raise NotImplementedError("this scheduler never asks a worker to give tests back")

    def remove_node(self, node: Node) -> str | None:
        """Returns the test that a crashed worker was running. Its other tests wait for its replacement."""
        pending = self._pending.pop(node)
        self._queue(pending[1:])
        return (self.collection or [])[pending[0]] if pending else None

    def _queue(self, indices: Sequence[int]) -> None:
        units: dict[str | int, tuple[str | None, list[int]]] = {}
        for index in indices:
            preset = preset_in((self.collection or [])[index], self._placement.presets)
            units.setdefault(preset or index, (preset, []))[1].append(index)
        self._waiting += sorted(units.values(), key=lambda unit: unit[0] is None)

    def _give(self, node: Node) -> bool:
        unit = next((unit for unit in self._waiting if self._placement.allows(unit[0], node)), None)
        if unit is not None:
            self._waiting.remove(unit)
            self._pending[node] += unit[1]
            node.send_runtest_some(unit[1])
        return unit is not None

    def _feed(self, node: Node) -> None:
        while not node.shutting_down and len(self._pending[node]) < 2:
            if not self._give(node):
                node.shutdown()

    def schedule(self) -> None:
        (first, collection), *others = self._collections.items()
        for node, own in others:
            if difference := report_collection_diff(collection, own, first.gateway.id, node.gateway.id):
                self.config.hook.pytest_collectreport(
                    report=pytest.CollectReport(node.gateway.id, "failed", difference, [])
                )
                self._waiting.clear()
                return
        if self.collection is None:
            self.collection = collection
            self._queue(range(len(collection)))
        ready = [node for node in self.nodes if node in self._collections and not node.shutting_down]
        for node in ready:  # one each first, or a worker could take two short presets and leave another idle
            if not self._pending[node]:
                self._give(node)
        for node in ready:
            self._feed(node)

"""What a reference asks of a server's size: its KV capacity, and what it takes to boot and to run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ...records.identity import Identity
from ...records.results import Ruling
from ...records.verdicts import Cause, Check
from ..evidence import Evidence
from ..reference import Reference
from .base import Obligation
from .of_reference import setups_beside

MOST_KV_LOSS = 0.2
_OF_THE_FRONT_END = re.compile(
    r"\blog\b|parser|tool|chat-template|served-model-name|tokens-details|allowed-|ssl-"
)
KV_TOKENS = "boot.kv_tokens"
COMPILE_CACHE = "boot.compile_cache"
Setups = list[tuple[Identity, Identity]]  # each as it was recorded, and as it is now


@dataclass(frozen=True)
class Move:
    """By how much a figure must pass all its recorded values to be named."""

    label: str
    unit: str
    share: float
    amount: float


_MOVES = {
    "boot_s": Move("the boot", "s", 0.5, 30),
    "compile_s": Move("compiling", "s", 0.25, 5),
    "rss_peak_mib": Move("the server's RAM", "MiB", 0.5, 200),
    "vram_peak_mib": Move("the server's GPU memory", "MiB", 0.25, 1024),
}


def _flags(identity: Identity) -> Identity:
    """Gives the model, and the flags that may have a say in its KV capacity."""
    flags = {key: value for key, value in identity.items() if key.startswith("server.") or key == "model"}
    return {key: value for key, value in flags.items() if not _OF_THE_FRONT_END.search(key)}


@dataclass(frozen=True)
class KeepsCapacity(Obligation):
    """With the same flags, the KV cache holds nearly as much. Other large moves are named, and do not fail."""

    check = Check.CAPACITY
    reference: Reference

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        if evidence.whole:
            setups = setups_beside(self.reference, evidence)
            yield from self._kv_capacity(setups)
            yield from self._moves(setups, evidence)

    def _kv_capacity(self, setups: Setups) -> Iterator[Ruling]:
        for old, new in setups:
            before, now = int(old.get(KV_TOKENS, 0)), int(new.get(KV_TOKENS, 0))
            if not (before and now) or now >= before * (1 - MOST_KV_LOSS):
                continue
            fell = f"KV capacity fell from {before:,} to {now:,} tokens"
            if _flags(old) == _flags(new):
                yield self.broken(
                    Cause.REGRESSION, f"regression: {fell}, with the same flags", metric="kv_tokens"
                )
            else:
                yield self.held("", "kv_tokens", fell)

    def _moves(self, setups: Setups, evidence: Evidence) -> Iterator[Ruling]:
        went_cold = any(
            (old.get(COMPILE_CACHE), new.get(COMPILE_CACHE)) == ("warm", "cold") for old, new in setups
        )
        for metric, move in _MOVES.items():
            if went_cold and move.unit == "s":
                continue
            grown = []
            for measurement in evidence.measurements.values():
                entry, now = self.reference.entry_for(measurement), measurement.summary(metric)
                if entry and now and metric in entry.metrics:
                    before = max(map(max, entry.metrics[metric]))
                    if now.value - before > max(move.amount, move.share * before):
                        grown.append((now.value, before))
            if grown:
                value, before = max(grown)
                yield self.held(
                    "", metric, f"{move.label} went from {before:,.0f} to {value:,.0f} {move.unit}"
                )

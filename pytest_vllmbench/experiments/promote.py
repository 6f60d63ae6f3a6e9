"""Moving a preset up a tier, on evidence alone."""

import os
import re
from contextlib import suppress
from typing import get_args

from ..errors import InputError
from ..files import read_text, write_atomically
from ..gate.baseline import ENOUGH_BOOTS
from ..gate.conclusion import decision_on
from ..gate.decision import Policy
from ..presets.layer import is_native
from ..presets.lint import unpinned
from ..presets.schema import Preset, Tier
from ..presets.yamlfile import FILE_LIMIT, read_mapping
from ..records.raw import digest
from ..records.results import PresetResult, RunResult
from ..records.verdicts import Check, Status, Verdict
from ..redact import pastable
from .project import Project

TIERS: tuple[str, ...] = get_args(Tier)
BOOTS_NEEDED = {"candidate": 1, "validated": ENOUGH_BOOTS, "production": ENOUGH_BOOTS}


def next_tier(preset: Preset) -> str:
    if preset.tier == TIERS[-1]:
        raise InputError(f"{preset.name} is already at the top tier, {preset.tier}")
    return TIERS[TIERS.index(preset.tier) + 1]


def _deciding_run(project: Project, preset: Preset) -> tuple[RunResult, PresetResult] | None:
    """The last run of these settings that was whole, or that broke something before it could be."""
    for entry in reversed(project.store.history([])):
        if (entry.preset, entry.settings) == (preset.name, digest(preset.settings)) and not entry.kept:
            with suppress(InputError):  # its folder may have been cleared
                run = project.store.load(entry.run)
                result = next(result for result in run.presets if result.name == preset.name)
                if (run.whole and not result.interrupted) or result.decision.that_are(Status.BROKEN):
                    return run, result
    return None


def missing_evidence(project: Project, preset: Preset, tier: str) -> list[str]:
    missing = [f"a pin: {what}" for what in unpinned(preset)]
    if preset.launch.kind in ("command", "url") and tier == "production":
        missing.append(
            "a pin: production needs launch.image or launch.requirements, so that the server can be made again"
        )
    if not (found := _deciding_run(project, preset)):
        gate_run = [
            "pytest",
            os.path.relpath(project.library.folder.parent),
            "--vllmbench-preset",
            preset.name,
        ]
        return [
            *missing,
            f"a run of the full suites with these settings: `{pastable(gate_run)}`",
        ]
    run, result = found
    if not any(measurement.quality for measurement in result.trusted()):
        missing.append("a passed quality test")
    if not any(
        "output_tps" in measurement.metrics and not measurement.synthetic for measurement in result.trusted()
    ):
        missing.append("a valid speed test on real prompts")
    reference = project.reference(preset.name, result.machine)
    baseline = reference.baseline if reference else None
    entries, needed = baseline.entries if baseline else {}, BOOTS_NEEDED[tier]
    key, boots = min(
        ((key, entry.boots) for key, entry in entries.items()), key=lambda pair: pair[1], default=("", 0)
    )
    if boots < needed:
        where = f" for {key}" if baseline and boots < baseline.boots else ""
        missing.append(
            f"{needed} recorded boot(s), and there are {boots}{where}: `vllmbench record {preset.name}`"
        )
    changes = [
        c
        for case in result.cases
        if reference
        for c in reference.setup_changes(case.key, result.identity_of(case))
    ]
    if changes := [change for change in dict.fromkeys(changes) if not change.startswith("boot.")]:
        missing.append(f"a baseline of this very setup; it differs in {'; '.join(changes[:3])}")
    # Only a gate run scores the baseline's text, and without a baseline the line above has said so.
    unfair = {Check.RESCORING} if run.mode != "gate" else set()
    unfair |= set() if reference else {Check.BASELINE}
    decision = decision_on(
        result, preset, reference, Policy(unchecked_fails=True), lambda due: due.check not in unfair
    )
    if failures := decision.failures or result.decision.failures:
        missing.append(f"a passing run: in {run.id}, {failures[0]}")
    if tier == "production" and not (result.verdict is decision.verdict is Verdict.PASS):
        last = decision.verdict if result.verdict is Verdict.PASS else result.verdict
        missing.append(f"a later run that passes the gate; the last one is '{last}'")
    return missing


def set_tier(project: Project, name: str, tier: str) -> None:
    """Edits the one line, so that the file keeps its comments."""
    path = project.library.find(name)
    text = read_text(path, FILE_LIMIT)
    if is_native(read_mapping(path)) or re.search(r"(?m)\A(\s*(#.*|---)\n)*\s*\{", text):
        raise InputError(
            f"{path}: a `tier:` line cannot be added here; "
            f"promote the preset that `vllmbench preset new {name}-{tier} --from {name}` makes"
        )
    edited, count = re.subn(r"""(?mi)^(tier\s*:\s*)["']?\w+["']?""", rf"\g<1>{tier}", text)
    write_atomically(path, edited if count else f"{text.rstrip()}\ntier: {tier}\n")

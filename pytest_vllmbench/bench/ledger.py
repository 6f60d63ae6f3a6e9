"""The measurements of one test, and what they need to know about the run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..client.session import Session
from ..errors import InputError, InvalidMeasurement
from ..gate.baseline import Baseline
from ..gate.judge import Judge
from ..gate.validity import LEVELS, Flaw
from ..importers.prompts import read_prompts, to_prompt
from ..presets.schema import Preset
from ..records.catalog import FORMULA_VERSION
from ..records.raw import Batch, Prompt, digest
from ..records.results import Measurement, Mode
from ..records.store import pack_batch
from ..redact import scrub_data
from ..servers.deployment import Deployment
from .run import Run

Prompts = Sequence[Any] | str | Path


@dataclass
class Ledger:
    key: str
    deployment: Deployment
    judge: Judge
    mode: Mode = "gate"
    recording: bool = False  # a recorded boot runs all its rounds at once
    other_presets: Mapping[str, Preset] = field(default_factory=dict)
    other_baselines: Mapping[str, Baseline] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    raw: list[bytes] = field(default_factory=list)
    prompt_ids: dict[str, list[int]] = field(default_factory=dict)
    phase: str = ""

    @property
    def preset(self) -> Preset:
        return self.deployment.preset

    @property
    def session(self) -> Session:
        session = self.deployment.server.session  # a new one after each boot
        session.on_batch = self._keep
        return session

    def _keep(self, batch: Batch) -> None:
        self.raw.append(
            pack_batch(batch, self.runs[-1].measurement.key if self.runs else self.key, self.phase)
        )

    def path(self, name: str | Path) -> Path:
        return self.deployment.site.root / Path(name).expanduser()

    def prompts(self, given: Prompts) -> list[Prompt]:
        """A list of prompts in any known shape, or the path of a file of them."""
        if isinstance(given, (str, Path)):
            return read_prompts(self.path(given))
        if not given:
            raise InputError("prompts: the list is empty")
        return [to_prompt(item, f"prompts[{index}]") for index, item in enumerate(given)]

    def open(
        self, kind: str, prompts: Sequence[Prompt], params: Mapping[str, Any], *, quality: bool, **hidden: Any
    ) -> Run:
        """Starts a measurement. Its workload is all that must be equal for two of them to compare."""
        session = self.session
        workload = {"formulas": FORMULA_VERSION, "kind": kind, **params}
        if prompts:
            workload |= {
                "prompts": digest([[prompt.messages, prompt.output_tokens, prompt.at] for prompt in prompts]),
                "sampling": session.sampling,
                "thinking": session.thinking,
                "extra_body": session.extra_body or None,
                "tokenizer": session.tokenizer_digest,
                "base_model": self.preset.base_model,
                **hidden,
            }
        workload = scrub_data({name: value for name, value in workload.items() if value is not None})
        key = f"{self.key}#{len(self.runs) + 1}" if self.runs else self.key
        self.runs.append(Run(Measurement(key, kind, quality, params=dict(params), workload=workload)))
        return self.runs[-1]

    def report(self, measurement: Measurement, flaws: Iterable[Flaw]) -> None:
        """Notes each kind of flaw once, and raises if one of them fails the test."""
        levels: dict[Any, Any] = LEVELS | self.preset.gate.validity
        for code, message in flaws:
            if all(finding.code != code for finding in measurement.findings):
                measurement.note(code, levels[code], message)
        if fatal := [
            f"{finding.code}: {finding.message}"
            for finding in measurement.findings
            if finding.level == "fail"
        ]:
            raise InvalidMeasurement("\n".join(fatal))

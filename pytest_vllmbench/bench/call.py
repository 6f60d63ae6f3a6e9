"""What a check is handed: one call of the bench, on one server, in one test."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any, TypedDict

from msgspec import structs

from ..client.session import Session
from ..errors import InputError, suggest
from ..gate.baseline import Baseline, Entry
from ..gate.reference import Reference
from ..importers.prompts import read_prompts, to_prompt
from ..importers.rows import require_whole_characters
from ..presets.changes import plain
from ..presets.flags import merge
from ..presets.layer import validate
from ..presets.schema import Preset, Quality, Workload
from ..quality.doubts import CollapseCheck
from ..quality.scorer import Scorer
from ..records.catalog import FORMULA_VERSION
from ..records.findings import Code, Flawed
from ..records.raw import Prompt, digest
from ..records.results import Measurement, Ruling
from ..redact import remember_within, scrub_data
from ..servers.deployment import Deployment
from ..servers.describe import greeting
from .limits import score_limit
from .notebook import Notebook

Prompts = Sequence[Any] | str | Path


@dataclass(frozen=True)
class References:
    """What a test is compared with, as far as that changes what it must measure."""

    own: Reference | None = None
    rulings_on: Callable[[Measurement], Sequence[Ruling]] = lambda measurement: ()
    presets: Mapping[str, Preset] = field(default_factory=dict)  # those that `quality` names
    baselines: Mapping[str, Baseline] = field(default_factory=dict)  # and theirs, on this machine
    recording: bool = False
    has_time: Callable[[float], bool] = lambda seconds: True
    sized_by: Baseline | None = None  # where there is no `own`
    rounds: Mapping[str, int] = field(default_factory=dict)  # by key, of an attempt that this one repeats
    only_loads: bool = False  # it plays just those rounds, and nothing that it measures is judged
    seconds_left: Callable[[], float] = lambda: inf  # of the budget


class Overrides(TypedDict, total=False):
    """What any call may change about its requests."""

    sampling: Mapping[str, Any] | None  # keys of the preset's `sampling`
    model: str | None  # another one that the server has, such as a LoRA
    extra_body: Mapping[str, Any] | None


@dataclass(frozen=True)
class Call:
    """The server, settings and notebook of one call. A change to its requests gives a new one."""

    deployment: Deployment
    preset: Preset
    session: Session
    notebook: Notebook
    references: References

    @property
    def workload(self) -> Workload:
        return self.preset.workload

    @property
    def quality(self) -> Quality:
        return self.preset.quality

    def overridden(self, name: str, overrides: Overrides) -> "Call":
        """Applies what the user passed to the call of this name."""
        sampling = overrides.get("sampling") or {}
        extra = overrides.get("extra_body") or {}
        model = overrides.get("model") or ""
        if not (isinstance(model, str) and isinstance(sampling, Mapping) and isinstance(extra, Mapping)):
            raise InputError(f"{name}: `model` takes a name, and `sampling` and `extra_body` take a dict")
        preset, session = self.preset, self.session
        if sampling or extra:
            given: Any = {"sampling": sampling, "client": {"extra_body": extra}}
            preset = validate(Preset, merge(preset.stated, plain(given)), name)
            remember_within(extra)
            session = replace(
                session,
                sampling=preset.sampling.fields,
                thinking=preset.sampling.switch,
                extra_body=merge(session.extra_body, plain(given["client"]["extra_body"])),
            )
        changed = replace(self, preset=preset, session=session)
        if not model:
            return changed
        if not changed._serves(model):
            served = [card["id"] for card in session.control.models()]
            raise InputError(f"{name}: model: the server has no '{model}'; {suggest(str(model), served)}")
        return replace(changed, session=replace(session, model=str(model)))

    def unseeded(self) -> "Call":
        """Leaves out a seed that the user did not ask for, since it turns vLLM's fused sampler off."""
        if self.session.greedy or self.preset.sampling.states("seed"):
            return self
        sampling = {name: value for name, value in self.session.sampling.items() if name != "seed"}
        return replace(self, session=replace(self.session, sampling=sampling))

    def _serves(self, model: str) -> bool:
        """A resolver may load a LoRA that the server does not list yet, so the server is asked."""
        session = replace(self.session, model=model, on_batch=lambda batch: None)
        try:
            if all(card["id"] != model for card in session.control.models()):
                session.ask([greeting(session, self.workload.api)])
        except Flawed as error:
            return error.status != 404
        return True

    @property
    def scorer(self) -> Scorer:
        """Gives the one of this boot and model, since it first has to find out how far it can be trusted."""
        learned, key = self.deployment.learned, ("scorer", self.session.model, self.quality.score_limit)
        if key not in learned:
            usual = self.deployment.session  # each test gives this one its own notebook
            session = replace(self.session, on_batch=lambda batch: usual.on_batch(batch))
            learned[key] = Scorer(session, score_limit(self.deployment, self.preset))
        scorer: Scorer = learned[key]
        return scorer

    def entry(self, measurement: Measurement) -> Entry | None:
        return self.references.own.entry_for(measurement) if self.references.own else None

    def collapse_check(self) -> CollapseCheck:
        return CollapseCheck(self.session, self.scorer, self.quality.collapse)

    def path(self, name: str | Path) -> Path:
        return self.deployment.resources.site.root / Path(name).expanduser()

    def prompts(self, given: Prompts) -> list[Prompt]:
        """A list of prompts in any known shape, or the path of a file of them."""
        if isinstance(given, (str, Path)):
            return self.servable(read_prompts(self.path(given)))
        if not given:
            raise InputError("prompts: the list is empty")
        require_whole_characters(given, "prompts")
        return self.servable(
            [to_prompt(row, f"prompts[{at}]", self.path(".")) for at, row in enumerate(given)]
        )

    def servable(self, prompts: list[Prompt]) -> list[Prompt]:
        """Without what a row says in vain: what the preset says too, or the model of some other server's log."""
        absent = {
            name for name in {p.fields.get("model") for p in prompts} if name and not self._serves(name)
        }
        usual = {"model": self.session.model, **self.session.sampling, **self.session.extra_body}

        def needed(prompt: Prompt) -> Prompt:
            fields = {k: v for k, v in prompt.fields.items() if k not in usual or usual[k] != v}
            unused = prompt.unused
            if fields.get("model") in absent:
                unused += (f"model {fields.pop('model')!r}, which the server does not have",)
            return structs.replace(prompt, fields=fields, unused=unused)

        return [needed(prompt) for prompt in prompts]

    def open(
        self, kind: str, prompts: Sequence[Prompt], params: Mapping[str, Any], *, quality: bool, **hidden: Any
    ) -> Measurement:
        """`hidden` is part of the workload too, and is not shown in reports."""
        session, workload = self.session, {"formulas": FORMULA_VERSION, "kind": kind, **params}
        if session.model != self.deployment.session.model:
            workload["model"] = scrub_data(session.model)
        if prompts:
            workload |= {
                "prompts": digest(
                    [[p.messages, p.output_tokens, p.at, *filter(None, [p.fields])] for p in prompts]
                ),
                "sampling": session.sampling,
                "thinking": session.thinking,
                "extra_body": scrub_data(session.extra_body) or None,
                "tokenizer": session.tokenizer_digest,
                "base_model": scrub_data(self.preset.base_model),
                **hidden,
            }
        self.notebook.begin(kind)
        measurement = self.notebook.open(
            kind,
            quality=quality,
            synthetic=bool(prompts) and prompts[0].tokens is not None,
            params=dict(params),
            workload={name: value for name, value in workload.items() if value is not None},
        )
        if self.deployment.foreign_graph:
            self.notebook.report(measurement, [(Code.FOREIGN_GRAPH, self.deployment.foreign_graph)])
        if unused := list(dict.fromkeys(key for prompt in prompts for key in prompt.unused)):
            measurement.note(
                Code.NOT_SENT, f"the prompts' rows have keys that are not sent: {', '.join(unused[:20])}"
            )
        return measurement

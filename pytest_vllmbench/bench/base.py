"""What all the calls of the bench share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypedDict, TypeVar
from weakref import WeakKeyDictionary

from msgspec import structs

from ..errors import InputError, suggest
from ..gate.baseline import Baseline, Entry
from ..gate.reference import Reference
from ..importers.prompts import read_prompts, to_prompt
from ..importers.rows import require_whole_characters
from ..presets.changes import plain
from ..presets.flags import merge
from ..presets.layer import validate
from ..presets.schema import Preset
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
from .run import Run

Prompts = Sequence[Any] | str | Path
_SCORERS: WeakKeyDictionary[Deployment, dict[tuple[str, int | None], Scorer]] = WeakKeyDictionary()
B = TypeVar("B", bound="BenchBase")
P = ParamSpec("P")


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


class Overrides(TypedDict, total=False):
    """What any call may change about its requests."""

    sampling: Mapping[str, Any] | None  # keys of the preset's `sampling`
    model: str | None  # another one that the server has, such as a LoRA
    extra_body: Mapping[str, Any] | None


def measuring(method: Callable[Concatenate[B, P], Run]) -> Callable[Concatenate[B, P], Run]:
    """Writes the call down, and applies its `Overrides` while it lasts."""
    known = [*signature(method).parameters, *Overrides.__annotations__]

    @wraps(method)
    def call(self: B, /, *args: P.args, **kwargs: P.kwargs) -> Run:
        for name in kwargs.keys() - set(known):
            raise TypeError(f"{method.__name__}() takes no argument '{name}'; {suggest(name, known[1:])}")
        overrides: Any = {name: kwargs[name] for name in Overrides.__annotations__ if name in kwargs}
        usual = self._session, self._preset
        try:
            with self._notebook.call():
                self._override(method.__name__, overrides)
                return method(self, *args, **kwargs)
        finally:
            self._session, self._preset = usual

    return call


class BenchBase:
    """Opens measurements on one server, for one test."""

    def __init__(
        self, deployment: Deployment, preset: Preset, notebook: Notebook, references: References
    ) -> None:
        self._deployment, self._preset, self._notebook = deployment, preset, notebook
        self._references, self._session = references, deployment.session
        self._workload, self._quality = preset.workload, preset.quality
        self._session.on_batch = notebook.keep

    def _override(self, call: str, overrides: Overrides) -> None:
        sampling, model, extra = (overrides.get(name) for name in Overrides.__annotations__)
        if not isinstance(model or "", str) or not all(
            isinstance(v or {}, Mapping) for v in (sampling, extra)
        ):
            raise InputError(f"{call}: `model` takes a name, and `sampling` and `extra_body` take a dict")
        if sampling or extra:
            given: Any = {"sampling": sampling or {}, "client": {"extra_body": extra or {}}}
            preset = self._preset = validate(Preset, merge(self._preset.stated, plain(given)), call)
            remember_within(given["client"]["extra_body"])
            self._session = replace(
                self._session,
                sampling=preset.sampling.fields,
                thinking=preset.sampling.switch,
                extra_body=merge(self._session.extra_body, plain(given["client"]["extra_body"])),
            )
        if model:
            if not self._serves(str(model)):
                served = [card["id"] for card in self._session.control.models()]
                raise InputError(f"{call}: model: the server has no '{model}'; {suggest(str(model), served)}")
            self._session = replace(self._session, model=str(model))

    def _serves(self, model: str) -> bool:
        """A resolver may load a LoRA that the server does not list yet, so the server is asked."""
        session = replace(self._session, model=model, on_batch=lambda batch: None)
        try:
            if all(card["id"] != model for card in session.control.models()):
                session.ask([greeting(session, self._workload.api)])
        except Flawed as error:
            return error.status != 404
        return True

    @property
    def _scorer(self) -> Scorer:
        """One for each boot and model, since it first has to find out how far it can be trusted."""
        scorers = _SCORERS.setdefault(self._deployment, {})
        if (key := (self._session.model, self._quality.score_limit)) not in scorers:
            usual = self._deployment.session  # each test gives this one its own notebook
            session = replace(self._session, on_batch=lambda batch: usual.on_batch(batch))
            scorers[key] = Scorer(session, score_limit(self._deployment, self._preset))
        return scorers[key]

    def _entry(self, measurement: Measurement) -> Entry | None:
        return self._references.own.entry_for(measurement) if self._references.own else None

    def _unseed(self) -> None:
        """A seed turns vLLM's fused sampler off, so a timed request that samples has one only if the user asks."""
        session = self._session
        if not session.greedy and not self._preset.sampling.states("seed"):
            self._session = replace(
                session, sampling={k: v for k, v in session.sampling.items() if k != "seed"}
            )

    def _collapse_check(self) -> CollapseCheck:
        return CollapseCheck(self._session, self._scorer, self._quality.collapse)

    def _path(self, name: str | Path) -> Path:
        return self._deployment.resources.site.root / Path(name).expanduser()

    def _prompts(self, given: Prompts) -> list[Prompt]:
        """A list of prompts in any known shape, or the path of a file of them."""
        if isinstance(given, (str, Path)):
            return self._servable(read_prompts(self._path(given)))
        if not given:
            raise InputError("prompts: the list is empty")
        require_whole_characters(given, "prompts")
        return self._servable(
            [to_prompt(row, f"prompts[{at}]", self._path(".")) for at, row in enumerate(given)]
        )

    def _servable(self, prompts: list[Prompt]) -> list[Prompt]:
        """Without what a row says in vain: what the preset says too, or the model of some other server's log."""
        absent = {
            name for name in {p.fields.get("model") for p in prompts} if name and not self._serves(name)
        }
        usual = {"model": self._session.model, **self._session.sampling, **self._session.extra_body}

        def needed(prompt: Prompt) -> Prompt:
            fields = {k: v for k, v in prompt.fields.items() if k not in usual or usual[k] != v}
            unused = prompt.unused
            if fields.get("model") in absent:
                unused += (f"model {fields.pop('model')!r}, which the server does not have",)
            return structs.replace(prompt, fields=fields, unused=unused)

        return [needed(prompt) for prompt in prompts]

    def _open(
        self, kind: str, prompts: Sequence[Prompt], params: Mapping[str, Any], *, quality: bool, **hidden: Any
    ) -> Measurement:
        """`hidden` is part of the workload too, and is not shown in reports."""
        session, workload = self._session, {"formulas": FORMULA_VERSION, "kind": kind, **params}
        if session.model != self._deployment.session.model:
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
                "base_model": scrub_data(self._preset.base_model),
                **hidden,
            }
        self._notebook.begin(kind)
        measurement = self._notebook.open(
            kind,
            quality=quality,
            synthetic=bool(prompts) and prompts[0].tokens is not None,
            params=dict(params),
            workload={name: value for name, value in workload.items() if value is not None},
        )
        if unused := list(dict.fromkeys(key for prompt in prompts for key in prompt.unused)):
            measurement.note(
                Code.NOT_SENT, f"the prompts' rows have keys that are not sent: {', '.join(unused[:20])}"
            )
        return measurement

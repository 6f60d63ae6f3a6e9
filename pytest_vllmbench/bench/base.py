"""What all the calls of the bench share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from ..errors import InputError
from ..gate.baseline import Baseline
from ..gate.reference import Reference
from ..importers.prompts import read_prompts, to_prompt
from ..presets.schema import Preset
from ..quality.doubts import CollapseCheck
from ..quality.scorer import Scorer
from ..records.catalog import FORMULA_VERSION
from ..records.raw import Prompt, digest
from ..records.results import Measurement
from ..redact import scrub_data
from ..servers.deployment import Deployment
from .limits import score_limit
from .notebook import Notebook
from .run import Run

Prompts = Sequence[Any] | str | Path
_SCORERS: WeakKeyDictionary[Deployment, dict[int | None, Scorer]] = WeakKeyDictionary()
B = TypeVar("B", bound="BenchBase")
P = ParamSpec("P")


@dataclass(frozen=True)
class References:
    """What a test is compared with, as far as that changes what it must measure."""

    own: Reference | None = None
    wants_more_rounds: Callable[[Measurement], bool] = lambda measurement: False
    presets: Mapping[str, Preset] = field(default_factory=dict)  # those that `quality` names
    baselines: Mapping[str, Baseline] = field(default_factory=dict)  # and theirs, on this machine


def measuring(method: Callable[Concatenate[B, P], Run]) -> Callable[Concatenate[B, P], Run]:
    @wraps(method)
    def call(self: B, /, *args: P.args, **kwargs: P.kwargs) -> Run:
        with self._notebook.call():
            return method(self, *args, **kwargs)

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

    @property
    def _scorer(self) -> Scorer:
        """One for each boot, since it first has to find out how far it can be trusted."""
        scorers, limit = _SCORERS.setdefault(self._deployment, {}), self._quality.score_limit
        if limit not in scorers:
            scorers[limit] = Scorer(self._session, score_limit(self._deployment, self._preset))
        return scorers[limit]

    def _collapse_check(self) -> CollapseCheck:
        return CollapseCheck(self._session, self._scorer, self._quality.collapse)

    def _path(self, name: str | Path) -> Path:
        return self._deployment.resources.site.root / Path(name).expanduser()

    def _prompts(self, given: Prompts) -> list[Prompt]:
        """A list of prompts in any known shape, or the path of a file of them."""
        if isinstance(given, (str, Path)):
            return read_prompts(self._path(given))
        if not given:
            raise InputError("prompts: the list is empty")
        return [to_prompt(item, f"prompts[{index}]") for index, item in enumerate(given)]

    def _open(
        self, kind: str, prompts: Sequence[Prompt], params: Mapping[str, Any], *, quality: bool, **hidden: Any
    ) -> Measurement:
        """`hidden` is part of the workload too, and is not shown in reports."""
        session, workload = self._session, {"formulas": FORMULA_VERSION, "kind": kind, **params}
        if prompts:
            workload |= {
                "prompts": digest([[prompt.messages, prompt.output_tokens, prompt.at] for prompt in prompts]),
                "sampling": session.sampling,
                "thinking": session.thinking,
                "extra_body": scrub_data(session.extra_body) or None,
                "tokenizer": session.tokenizer_digest,
                "base_model": scrub_data(self._preset.base_model),
                **hidden,
            }
        self._notebook.phase = kind
        return self._notebook.open(
            kind,
            quality=quality,
            synthetic=bool(prompts) and prompts[0].tokens is not None,
            params=dict(params),
            workload={name: value for name, value in workload.items() if value is not None},
        )

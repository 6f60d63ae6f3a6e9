"""The object that tests hold. Each of its methods is a plain function in the module of its kind."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, Concatenate, ParamSpec

from ..errors import suggest
from ..presets.schema import Preset
from ..servers.deployment import Deployment
from . import answers, audit, boot, decoding, features, own, pooling, speed, texts
from .call import Call, Overrides, References
from .notebook import Notebook
from .run import Run

P = ParamSpec("P")


def _method(check: Callable[Concatenate[Call, P], Run]) -> "Callable[Concatenate[Bench, P], Run]":
    """Makes a method that writes the check down, and hands it a call with the user's `Overrides` applied."""
    name = check.__name__
    known = [*list(signature(check).parameters)[1:], *Overrides.__annotations__]

    @wraps(check)
    def method(bench: "Bench", /, *args: P.args, **kwargs: P.kwargs) -> Run:
        for unknown in kwargs.keys() - set(known):
            raise TypeError(f"{name}() takes no argument '{unknown}'; {suggest(unknown, known)}")
        overrides: Any = {key: kwargs[key] for key in Overrides.__annotations__ if key in kwargs}
        with bench._call.notebook.call():
            return check(bench._call.overridden(name, overrides), *args, **kwargs)

    return method


class Bench:
    """The `vllm_bench` fixture. Each call is one measurement, which the preset and the baseline gate.

    An argument that is left as None comes from the preset's `workload` or `quality`.
    """

    def __init__(
        self, deployment: Deployment, preset: Preset, notebook: Notebook, references: References
    ) -> None:
        self._call = Call(deployment, preset, deployment.session, notebook, references)
        deployment.session.on_batch = notebook.keep

    throughput = _method(speed.throughput)
    realistic = _method(speed.realistic)
    chat_c1 = _method(speed.chat_c1)
    open_loop = _method(speed.open_loop)
    trace = _method(speed.trace)
    max_rate = _method(speed.max_rate)
    conversations = _method(speed.conversations)
    shared_prefix = _method(speed.shared_prefix)
    soak = _method(speed.soak)
    decode = _method(decoding.decode)
    acceptance = _method(decoding.acceptance)
    cover = _method(decoding.cover)
    needle = _method(answers.needle)
    canaries = _method(answers.canaries)
    structured_output = _method(answers.structured_output)
    tool_calls = _method(answers.tool_calls)
    checks = _method(answers.checks)
    agent = _method(answers.agent)
    thinking = _method(answers.thinking)
    outputs = _method(texts.outputs)
    drift = _method(texts.drift)
    consistency = _method(texts.consistency)
    record = _method(own.record)
    boot_log = _method(boot.boot_log)
    vectors = _method(pooling.vectors)
    pooling = _method(pooling.pooling)
    features = _method(features.features)
    audit = _method(audit.audit)

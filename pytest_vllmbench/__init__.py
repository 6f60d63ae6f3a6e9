"""vLLM benchmarks as tests.

pytest imports this module on every run, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bench.bench import Bench
    from .bench.run import Metric, Run
    from .bench.server import Server
    from .errors import InputError, InvalidMeasurement, NotMeasured, ServerError, VllmbenchError
    from .presets.schema import Preset
    from .records.findings import Finding
    from .records.raw import Prompt, Reply
    from .records.results import Decision, Ruling
    from .records.verdicts import Status, Verdict

__version__ = "0.3.0"
__all__ = [
    "Bench",
    "Decision",
    "Finding",
    "InputError",
    "InvalidMeasurement",
    "Metric",
    "NotMeasured",
    "Preset",
    "Prompt",
    "Reply",
    "Ruling",
    "Run",
    "Server",
    "ServerError",
    "Status",
    "Verdict",
    "VllmbenchError",
]

_HOMES = {
    "bench.bench": ["Bench"],
    "bench.run": ["Metric", "Run"],
    "bench.server": ["Server"],
    "presets.schema": ["Preset"],
    "records.findings": ["Finding"],
    "records.raw": ["Prompt", "Reply"],
    "records.results": ["Decision", "Ruling"],
    "records.verdicts": ["Status", "Verdict"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    home = next((module for module, names in _HOMES.items() if name in names), "errors")
    return getattr(import_module(f"{__name__}.{home}"), name)

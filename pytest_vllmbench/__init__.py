"""vLLM benchmarks as tests.

pytest imports this module on every run, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bench.bench import Bench
    from .bench.run import Metric, Run
    from .errors import InputError, InvalidMeasurement, NotMeasured, ServerError, VllmbenchError
    from .presets.schema import Preset

__version__ = "0.1.0"
__all__ = [
    "Bench",
    "InputError",
    "InvalidMeasurement",
    "Metric",
    "NotMeasured",
    "Preset",
    "Run",
    "ServerError",
    "VllmbenchError",
]

_HOMES = {"Bench": "bench.bench", "Metric": "bench.run", "Run": "bench.run", "Preset": "presets.schema"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'errors')}"), name)

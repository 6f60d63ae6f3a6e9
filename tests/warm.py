"""What the fork server of forked.py does once, so that no run has to."""

import gc
from importlib import import_module, metadata

from _pytest.config import default_plugins

from pytest_vllmbench import Preset

PLUGINS = ["xdist.plugin", "xdist.looponfail", "pytest_benchmark.plugin", "pytest_rerunfailures"]
LIBRARIES = ["httpcore", "bs4", "jsonschema", "rich.table", "plotly.offline"]
OURS = ["pytest_vllmbench.plugin.activation", "pytest_vllmbench.cli"]

for name in [*(f"_pytest.{plugin}" for plugin in default_plugins), *PLUGINS, *LIBRARIES, *OURS]:
    import_module(name)
Preset().model_dump()


class _Installed:
    """A distribution as pytest looks at it. Finding them all anew would be a tenth of a short run."""

    def __init__(self, distribution):
        self.entry_points = [point for point in distribution.entry_points if point.group == "pytest11"]
        self.metadata, self.version = distribution.metadata, distribution.version
        self.files = distribution.files if self.entry_points else None


_WITH_PLUGINS = [found for found in map(_Installed, metadata.distributions()) if found.entry_points]
metadata.distributions = lambda: _WITH_PLUGINS
gc.freeze()

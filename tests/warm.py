"""What the fork server of forked.py does once, so that no run has to."""

import gc
import inspect
import io
from importlib import import_module, metadata
from itertools import takewhile

import psutil
from _pytest.config import default_plugins
from _pytest.fixtures import FixtureManager

from pytest_vllmbench import Preset

PLUGINS = [
    "xdist.plugin",
    "xdist.looponfail",
    "pytest_benchmark.plugin",
    "pytest_benchmark.storage.file",
    "pytest_rerunfailures",
]
LIBRARIES = ["httpcore", "bs4", "jsonschema", "rich.table", "plotly.offline", "pdb", "encodings.idna"]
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

_open_text = psutil._pslinux.open_text


def _without_closed_sockets(path):
    """Linux lists the listeners first. The many sockets that other tests have closed would be a tenth too."""
    if not path.endswith(("/net/tcp", "/net/tcp6")):
        return _open_text(path)
    with open(path) as table:
        return io.StringIO("".join(takewhile(lambda line: line.split()[3] in ("st", "0A"), table)))


psutil._pslinux.open_text = _without_closed_sockets
# That check only warns, and looks at every name of every plugin.
FixtureManager._check_for_wrapped_fixture = lambda *_, **__: None
inspect.getmodule(inspect.currentframe())  # fills the table that a traceback needs
gc.freeze()

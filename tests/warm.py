"""What the fork server of forked.py does once, so that no run has to."""

import gc
from importlib import import_module

from _pytest.config import default_plugins

from pytest_vllmbench import Preset

PLUGINS = ["xdist.plugin", "xdist.looponfail", "pytest_benchmark.plugin", "pytest_rerunfailures"]
LIBRARIES = ["httpcore", "bs4", "jsonschema", "rich.table", "plotly.offline"]
OURS = ["pytest_vllmbench.plugin.activation", "pytest_vllmbench.cli"]

for name in [*(f"_pytest.{plugin}" for plugin in default_plugins), *PLUGINS, *LIBRARIES, *OURS]:
    import_module(name)
Preset().model_dump()
gc.freeze()

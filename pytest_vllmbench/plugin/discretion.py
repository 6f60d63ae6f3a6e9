"""Keeping secrets out of pytest's own text: a failed assert shows its values, and JUnit XML keeps them."""

from typing import Any

import pytest

from ..presets.variables import map_strings
from ..redact import scrub_shortened


class Discretion:
    """Scrubs each report before any other plugin sees it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def _scrub(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        report.sections[:] = [(title, scrub_shortened(text)) for title, text in report.sections]
        if not report.longrepr:
            return
        hook, config = self._config.hook, self._config
        data: Any = hook.pytest_report_to_serializable(config=config, report=report)
        given = data["longrepr"]
        if isinstance(given, tuple):  # of a skip
            report.longrepr = (given[0], given[1], scrub_shortened(given[2]))
        elif (clean := map_strings(given, scrub_shortened)) != map_strings(given, str):
            again = hook.pytest_report_from_serializable(config=config, data=data | {"longrepr": clean})
            report.longrepr = again.longrepr

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Any:
        self._scrub(report)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> Any:
        self._scrub(report)
        return (yield)

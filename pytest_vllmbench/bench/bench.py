"""The object that tests hold."""

from ..errors import NotApplicable
from ..gate.obligations.of_preset import log_problem
from ..records.findings import Code
from ..records.results import Summary
from ..servers import bootlog
from .audit import AuditBench
from .base import measuring
from .decoding import DecodingBench
from .own import OwnBench
from .pooling import PoolingBench
from .run import Run
from .texts import TextBench


class Bench(DecodingBench, PoolingBench, TextBench, AuditBench, OwnBench):
    """The `vllm_bench` fixture. Each call is one measurement, which the preset and the baseline gate."""

    @measuring
    def boot_log(self) -> Run:
        """Boot times and KV capacity as metrics. Fails on `log.forbid` and `log.require`."""
        connection, rules = self._deployment.connection, self._preset.log
        if connection.log_path is None:
            raise NotApplicable("an attached server's log cannot be read")
        measurement = self._open("boot", [], {}, quality=False)
        measurement.metrics.update({name: Summary.of(v) for name, v in self._deployment.boot_facts.items()})
        for line in bootlog.fallbacks(connection.read_log()):
            measurement.note(Code.FALLBACK, line)
        for required, patterns in ((False, rules.forbid), (True, rules.require)):
            for pattern, found in connection.search_log(patterns).items():
                if problem := log_problem(pattern, required, found):
                    measurement.note(Code.LOG, problem)
        self._notebook.report(measurement, [])
        return Run(measurement)

"""The object that tests hold."""

from ..errors import InvalidMeasurement, NotApplicable
from ..records.results import Summary
from ..servers import bootlog
from .answers import QualityBench
from .ledger import Ledger
from .run import Run
from .speed import SpeedBench


class Bench(SpeedBench, QualityBench):
    """The `vllm_bench` fixture. Each call is one measurement, judged when the test returns."""

    def __init__(self, ledger: Ledger) -> None:
        SpeedBench.__init__(self, ledger)
        QualityBench.__init__(self, ledger)

    def boot_log(self) -> Run:
        """Boot times and KV capacity as metrics. Fails on `log.forbid` and `log.require`."""
        deployment, rules = self._ledger.deployment, self._ledger.preset.log
        if deployment.server.log_path is None:
            raise NotApplicable("an attached server's log cannot be read, so `log` rules are not checked")
        run, log = self._ledger.open("boot", [], {}, quality=False), deployment.log
        run.measurement.metrics = {
            name: Summary(value, [value]) for name, value in deployment.boot_facts.items()
        }
        for line in bootlog.fallbacks(log):
            run.measurement.note("fallback", "mark", line)
        present = bootlog.matching(rules.require, log)
        broken = [
            f"log.forbid: the log says: {line}" for line in bootlog.matching(rules.forbid, log).values()
        ]
        broken += [
            f"log.require: no line has {pattern!r}" for pattern in rules.require if pattern not in present
        ]
        for message in broken:
            run.measurement.note("log", "fail", message)
        if broken:
            raise InvalidMeasurement("\n".join([*broken, f"full log: {deployment.server.log_path}"]))
        return run

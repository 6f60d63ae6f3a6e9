"""The check of the server's log."""

from ..errors import NotApplicable
from ..gate.obligations.of_preset import log_problem
from ..records.findings import Code
from ..records.results import Summary
from ..servers import bootlog
from .call import Call
from .run import Run


def boot_log(call: Call) -> Run:
    """Boot times and KV capacity as metrics. Fails on `log.forbid` and `log.require`."""
    connection, rules = call.deployment.connection, call.preset.log
    if connection.log_path is None:
        raise NotApplicable("an attached server's log cannot be read")
    measurement = call.open("boot", [], {}, quality=False)
    measurement.metrics.update({name: Summary.of(v) for name, v in call.deployment.boot_facts.items()})
    for line in bootlog.fallbacks(connection.read_log()):
        measurement.note(Code.FALLBACK, line)
    for required, patterns in ((False, rules.forbid), (True, rules.require)):
        for pattern, found in connection.search_log(patterns).items():
            if problem := log_problem(pattern, required, found):
                measurement.note(Code.LOG, problem)
    call.notebook.report(measurement, [])
    return Run(measurement)

"""The last line of `make chaos`."""

from collections import Counter

TOTALS = ["wrong keys", "false completes", "inexact restores"]


def pytest_unconfigure(config):
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None or hasattr(config, "workerinput"):
        return
    reports = [*terminal.stats.get("passed", []), *terminal.stats.get("failed", [])]
    facts = [fact for report in reports for fact in getattr(report, "user_properties", [])]
    operations = Counter(value for name, value in facts if name == "operation")
    if not operations:
        return
    seeds = ", ".join(f"{operation} {n}" for operation, n in sorted(operations.items()))
    landed = sum(name == "landed" for name, _ in facts)
    totals = ", ".join(f"{t} {sum(n for name, n in facts if name == t)}" for t in TOTALS)
    terminal.write_line(
        f"{operations.total()} seeds ({seeds}), {sum(report.failed for report in reports)} failed, "
        f"{landed} faults landed: {totals}"
    )

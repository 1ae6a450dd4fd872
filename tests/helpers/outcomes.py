"""A pytest plugin that writes each outcome at once, so that a run which is killed loses none.

`-p outcomes --outcomes=FILE` gives a line of JSON for each: the outcome, its reason, the test's
name, and the traceback.
"""

import json


def pytest_addoption(parser):
    parser.addoption("--outcomes", help="the file for a line of JSON on each test")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Workers send their reports to the first process.
        config.pluginmanager.register(_Writer(config.getoption("outcomes")))


class _Writer:
    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._write(report)

    def pytest_collectreport(self, report):
        if not report.passed:
            self._write(report)

    def _write(self, report):
        if report.skipped:
            reason = report.longrepr[2].removeprefix("Skipped: ")
        elif crash := getattr(report.longrepr, "reprcrash", None):
            reason = crash.message
        else:
            reason = report.longreprtext.rpartition("\n")[2]
        name = report.nodeid.rpartition("/")[2]
        line = report.outcome, reason.partition("\n")[0], name, report.longreprtext
        with open(self.path, "a") as file:
            print(json.dumps(line), file=file)

"""A pytest plugin that lets a long run go on where it stopped."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--passed",
        type=Path,
        metavar="FILE",
        help="leave out the tests that FILE lists, and add to it each test that passes",
    )


def pytest_configure(config):
    if path := config.getoption("passed"):
        config.pluginmanager.register(PassedTests(path, in_worker=hasattr(config, "workerinput")))


class PassedTests:
    """The file has a line for each test: its seconds, a tab and its id."""

    def __init__(self, path, in_worker):
        path.touch()
        self._path, self._in_worker, self._reports = path, in_worker, {}
        self._earlier = {line.partition("\t")[2] for line in path.read_text().splitlines()}

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[i for i in items if i.nodeid in self._earlier])
        items[:] = [item for item in items if item.nodeid not in self._earlier]

    def pytest_runtest_logreport(self, report):
        if self._in_worker:  # xdist's controller gets the same report
            return
        reports = self._reports.setdefault(report.nodeid, [])
        reports.append(report)
        if report.when == "teardown" and all(each.passed for each in reports):
            with self._path.open("a") as file:
                file.write(f"{sum(each.duration for each in reports):.1f}\t{report.nodeid}\n")

    def pytest_sessionfinish(self, session, exitstatus):
        if self._earlier and exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

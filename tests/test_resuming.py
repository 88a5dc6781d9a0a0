import sys

from tests.support.processes import ROOT, run

TESTS = """
import os, pytest

@pytest.fixture
def bad_end():
    yield
    assert "MENDED" in os.environ

def test_passes(): pass
def test_fails(): assert "MENDED" in os.environ
def test_fails_at_its_end(bad_end): pass
"""


def test_a_second_run_has_only_the_tests_that_did_not_pass(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)

    def pytest(*arguments, **variables):
        variables |= {"PYTHONPATH": ROOT, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_ADDOPTS": ""}
        line = [
            "-m",
            "pytest",
            "-p",
            "tests.support.resuming",
            "-p",
            "xdist.plugin",
            "--passed=passed",
        ]
        result = run(sys.executable, *line, *arguments, cwd=tmp_path, env=variables)
        lines = (tmp_path / "passed").read_text().splitlines()
        return result, [line.partition("::")[2] for line in lines]

    result, passed = pytest("-n", "1")
    assert (result.returncode, passed) == (1, ["test_passes"])
    result, passed = pytest(MENDED=1)
    assert "2 passed, 1 deselected" in result.stdout
    assert passed == ["test_passes", "test_fails", "test_fails_at_its_end"]
    assert pytest()[0].returncode == 0

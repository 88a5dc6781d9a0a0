"""Loads the functions and constants of one of vLLM's test files, which cannot be imported here."""

import ast
import itertools
from importlib import metadata
from pathlib import PurePath

from packaging.version import Version

from tests.support.vllm_sdist import sdist_folder


def load(path, names, wanted=None):
    """Return the file's globals. `names` stands for its imports, and outranks its definitions."""
    version, path = Version(metadata.version("vllm")).public, PurePath(path)
    file = sdist_folder(version, str(path.parent)) / path.name
    tree = ast.parse(file.read_text())

    def is_kept(node):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            return wanted is None or node.name in wanted
        return isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in (wanted or ())

    tree.body, found = list(filter(is_kept, tree.body)), dict(names)
    exec(compile(tree, file, "exec"), found)
    found.update(names)
    return found


def run(test, **fixtures):
    """Call a test with each set of its parameters."""
    marks = [mark.args for mark in getattr(test, "pytestmark", ())]
    for values in itertools.product(*(values for _, values in marks)):
        test(**dict(zip((name for name, _ in marks), values, strict=True)), **fixtures)

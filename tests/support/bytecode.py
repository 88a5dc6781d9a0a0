"""Saves a new environment from compiling its packages."""

import sysconfig
from pathlib import Path


def borrow_bytecode(environment):
    """Link to this environment's, which Python uses only where the source's size and time match."""
    (site,) = environment.glob("lib/python*/site-packages")
    ours = Path(sysconfig.get_path("purelib"))
    for compiled in ours.rglob("__pycache__"):
        if (folder := site / compiled.relative_to(ours)).parent.is_dir() and not folder.exists():
            folder.mkdir()
            for file in compiled.iterdir():
                (folder / file.name).symlink_to(file)

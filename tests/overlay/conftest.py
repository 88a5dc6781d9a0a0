import shutil
from importlib import metadata
from pathlib import Path

import pytest

from ascend_overlay.version_gates.gate import installed_vllm
from ascend_overlay.version_gates.records import release_of

RELEASE = release_of(metadata.version("vllm"))


class VllmCopy:
    """The installed vLLM by links, in which a test can replace files."""

    def __init__(self, folder):
        self.path = folder
        self._installed = installed_vllm().path
        for file in self._installed.glob("vllm-*.dist-info/METADATA"):
            (folder / file.parent.name).mkdir()
            shutil.copy(file, folder / file.parent.name)
        (folder / "vllm").symlink_to(self._installed / "vllm")

    def write(self, name, text):
        target = self.path / "vllm" / name
        for parent in reversed(Path("vllm", name).parents):
            self._unshare(self.path / parent)
        target.unlink(missing_ok=True)
        target.write_text(text)

    def edit(self, name, old, new):
        text = (self.path / "vllm" / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def set_version(self, version):
        self.write(
            "_version.py", f"__version__ = version = {version!r}\n__version_tuple__ = (0, 1)"
        )

    @staticmethod
    def _unshare(folder):
        if folder.is_symlink():
            real = folder.resolve()
            folder.unlink()
            folder.mkdir()
            for entry in real.iterdir():
                if entry.name == "__pycache__":  # a copy, as an edited file's is written anew
                    shutil.copytree(entry, folder / entry.name)
                else:
                    (folder / entry.name).symlink_to(entry)


@pytest.fixture
def vllm_copy(tmp_path):
    (tmp_path / "site").mkdir()
    return VllmCopy(tmp_path / "site")

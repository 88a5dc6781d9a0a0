"""Small wheels, and a package index in a folder that pip and uv both read."""

import ensurepip
import zipfile
from pathlib import Path


def write_wheel(folder, project, version, files):
    stem = f"{project.replace('-', '_')}-{version}"
    metadata = {
        "METADATA": f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, text in (
            files | {f"{stem}.dist-info/{n}": t for n, t in metadata.items()}
        ).items():
            wheel.writestr(name, text)
    return path


class Index:
    def __init__(self, folder, installer):
        self.folder = folder / "index"
        self.cache = folder / "cache" / "ascend-overlay"
        self.env = {
            "XDG_CACHE_HOME": self.cache.parent,
            "UV_CACHE_DIR": self.cache.parent / "uv",
            "UV_NO_CONFIG": "1",
            "UV_DEFAULT_INDEX": self.folder.as_uri(),
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_INDEX_URL": self.folder.as_uri(),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }
        if installer == "pip":  # the environments have none, but Python brings its wheel
            self.env["PYTHONPATH"] = next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*"))

    def publish(self, project, version, files):
        page = self.folder / project
        page.mkdir(parents=True, exist_ok=True)
        write_wheel(page, project, version, files)
        links = (f'<a href="{wheel.name}">{wheel.name}</a>' for wheel in page.glob("*.whl"))
        (page / "index.html").write_text(
            f"<!DOCTYPE html><html><body>{''.join(links)}</body></html>"
        )

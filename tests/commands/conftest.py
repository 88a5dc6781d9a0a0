import pytest

from ascend_overlay.checks.host import Host


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def own_cache(cache_folder, monkeypatch):
    """Where the overlay remembers its trial of torch-npu."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_folder))


@pytest.fixture
def write(tmp_path):
    def write(name, text=""):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write


@pytest.fixture
def host(tmp_path):
    """Makes a host whose root is `tmp_path`, with just the variables given."""

    def make(**variables):
        variables = {"HOME": tmp_path / "home/ada", **variables}
        return Host(tmp_path, {name: str(value) for name, value in variables.items()})

    return make


@pytest.fixture
def distribution(write, tmp_path, monkeypatch):
    """Installs a distribution's metadata in `site`, for this process and its children."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    def install(name, version, entry_points=""):
        folder = f"site/{name.replace('-', '_')}-{version}.dist-info"
        write(f"{folder}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        write(f"{folder}/entry_points.txt", entry_points)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install

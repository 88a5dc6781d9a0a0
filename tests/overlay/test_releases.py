"""Opening a RELEASE: fetching, the cache, and wheels that are damaged or hostile."""

import json
import shutil
import socket
import zipfile

import pytest

from ascend_overlay.audit.torch_npu_wheel import find_torch_npu
from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates import source
from ascend_overlay.version_gates.releases import open_release
from tests.overlay.wheels import Index, write_wheel
from tests.support.processes import command, last_line, refusal

OLD = {"vllm/__init__.py": "def f(x): ...", "vllm/_C.so": "compiled"}
NEW = {"vllm/__init__.py": "def f(x, y): ..."}


def _drift(old, new, *flags, env):
    return command("drift", "vllm:f", "--from", old, "--to", new, *flags, env=env)


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.full)])
def test_a_version_is_fetched_once_and_only_its_python_is_kept(tmp_path, installer):
    index = Index(tmp_path, installer)
    for version, files in ("0.1.0", OLD), ("0.3.0", NEW):
        index.publish("vllm", version, files)
    message = refusal(_drift("0.2.0", "0.3.0", env=index.env))
    assert "no wheel of vLLM 0.2.0" in message
    assert "The nearest below it is 0.1.0. The newest is 0.3.0." in message

    result = _drift("0.1", "0.3.0", "--json", env=index.env)
    assert json.loads(result.stdout)["kind"] == "signature"
    assert "Fetching vLLM 0.1.0" in result.stderr
    assert {path.name for path in index.cache.iterdir()} == {"vllm-0.1.0.zip", "vllm-0.3.0.zip"}
    with zipfile.ZipFile(index.cache / "vllm-0.1.0.zip") as kept:
        assert kept.namelist() == ["vllm/__init__.py", "vllm-0.1.0.dist-info/METADATA"]

    (index.cache / "vllm-0.3.0.zip").write_bytes(b"cut short")
    assert "--offline" in refusal(_drift("0.1.0", "0.3.0", "--offline", env=index.env))
    assert _drift("0.1.0", "0.3.0", "--json", env=index.env).stdout == result.stdout
    shutil.rmtree(index.folder)
    again = _drift("0.1.0", "0.3.0", "--json", env=index.env)
    assert (again.stdout, again.stderr) == (result.stdout, "")


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.full)])
def test_no_network_is_not_taken_for_an_unknown_version(tmp_path, installer):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/"
        env = Index(tmp_path, installer).env | {"UV_DEFAULT_INDEX": url, "PIP_INDEX_URL": url}
        result = _drift("0.1.0", "0.3.0", env=env | {"UV_HTTP_RETRIES": 0, "PIP_RETRIES": 0})
    assert "The package index gives no answer" in refusal(result)


@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.full)])
def test_a_fetched_wheel_writes_nothing_outside_the_cache(tmp_path, installer):
    index = Index(tmp_path, installer)
    escapes = ["../" * depth + "escaped.py" for depth in range(1, 5)] + [f"{tmp_path}/escaped.py"]
    index.publish("vllm", "0.1.0", OLD | dict.fromkeys(escapes, ""))
    messages = _drift("0.1.0", "0.1.0", env=index.env).stderr
    assert "Fetching vLLM 0.1.0" in messages
    assert "Traceback" not in messages
    assert list(tmp_path.rglob("escaped.py")) == []
    for kept in index.cache.iterdir():
        assert not [name for name in zipfile.ZipFile(kept).namelist() if "escaped" in name]


def test_asking_the_index_runs_nothing_from_the_current_folder(tmp_path, monkeypatch):
    index = Index(tmp_path, "uv")
    index.publish("torch-npu", "9.1.0", {})
    for name, value in index.env.items():
        monkeypatch.setenv(name, str(value))
    for name in "pip.py", "uv.py":
        (tmp_path / name).write_text("raise SystemExit('the checkout ran')")
    monkeypatch.chdir(tmp_path)
    assert find_torch_npu("9.1.0", offline=False).version == "9.1.0"


def test_the_index_says_whether_a_torch_npu_exists(tmp_path, monkeypatch):
    index = Index(tmp_path, "uv")
    for name, value in index.env.items():
        monkeypatch.setenv(name, str(value))
    unanswered = find_torch_npu("9.1.0", offline=False)
    assert (unanswered.ok, unanswered.detail[:9]) == (False, "Not known")
    index.publish("torch-npu", "9.1.0.post2", {})
    assert find_torch_npu("9.1.0", offline=False)[:2] == (True, "9.1.0.post2")
    assert find_torch_npu("9.1.0", offline=True)[:2] == (True, None)
    absent = "There is none for torch 9.2.0. The newest is 9.1.0.post2."
    assert find_torch_npu("9.2.0", offline=False) == (False, None, absent)


@pytest.mark.parametrize("name", ["../out.py", "/out.py", "vllm/../../out.py"])
def test_a_wheel_with_a_path_that_leads_out_is_refused(tmp_path, name):
    with pytest.raises(OverlayError, match="leads out of it"):
        open_release(str(write_wheel(tmp_path, "vllm", "1", OLD | {name: ""})))


def test_an_oversized_wheel_is_refused_unread(tmp_path, monkeypatch):
    with open(tmp_path / "sparse.whl", "wb") as file:
        file.truncate(source.MAX_WHEEL_BYTES + 1)
    with pytest.raises(OverlayError, match="is over 2 GiB"):
        open_release(file.name)
    wheel = write_wheel(tmp_path, "vllm", "1", {f"vllm/m{n}.py": " " * 2**20 for n in range(3)})
    monkeypatch.setattr(source, "MAX_SOURCE_BYTES", 2 * 2**20)
    with pytest.raises(OverlayError, match="over 2 MiB of Python"):
        open_release(str(wheel))
    monkeypatch.setattr(source, "MAX_FILES", 2)
    with pytest.raises(OverlayError, match="over 2 files"):
        open_release(str(wheel))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
def test_a_wheel_that_is_damaged_inside_is_refused(tmp_path, method):
    wheel = tmp_path / "vllm.whl"
    with zipfile.ZipFile(wheel, "w", method) as archive:
        archive.writestr("vllm/__init__.py", "def f(): ...\n" * 99)
    data = wheel.read_bytes()
    wheel.write_bytes(data[:50] + b"\xff" * 8 + data[58:])
    assert "not a readable wheel" in refusal(_drift(wheel, wheel, env={}))


def test_the_package_itself_gets_its_parent_suggested(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    with pytest.raises(OverlayError, match=f"holds no vllm/ package.*Did you mean {tmp_path}\\?"):
        open_release(str(tmp_path / "vllm"))


def test_looking_for_an_installer_leaves_setuptools_importable():
    code = """
        from ascend_overlay.version_gates.installer import find_installer
        find_installer()
        import setuptools, distutils
        print(distutils.__file__)
    """
    assert "setuptools" in last_line(code)

"""Which vLLM is admitted, and the `gate` command."""

import json
import zipfile
from importlib import metadata

import pytest

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.index import load_index
from ascend_overlay.version_gates import records
from ascend_overlay.version_gates.fingerprint import fingerprint
from ascend_overlay.version_gates.gate import admit, installed_vllm
from ascend_overlay.version_gates.source import MAX_FILE_BYTES, Folder
from ascend_overlay.version_gates.symbols import Symbols
from tests.overlay.conftest import RELEASE
from tests.support.processes import command, refusal

WORKER_UTILS = "v1/worker/utils.py"


def _admit(vllm_copy, assume=None):
    return admit(Folder(vllm_copy.path), load_index(), assume)


def _stored(release):
    return json.loads((records.RECORDS / f"{release}.json").read_text())


@pytest.mark.parametrize("suffix", ["", "+empty", "rc1", ".post1", "rc2+cu130"])
def test_builds_of_a_release_count_as_that_release(vllm_copy, suffix):
    vllm_copy.set_version(f"0.34.0{suffix}")
    assert _admit(vllm_copy) == (f"0.34.0{suffix}", "0.34.0", None)


@pytest.mark.parametrize(
    "version",
    [
        "0.35.0.dev7",
        "0.35.1",
        *(pytest.param(v, marks=pytest.mark.full) for v in ("0.1.dev1+g1a2b3c", "dev")),
    ],
)
def test_an_unlisted_version_is_judged_by_its_code(vllm_copy, version):
    vllm_copy.set_version(version)
    vllm_copy.edit(
        WORKER_UTILS, "    raw_size = sizes.pop()", "    raw_size = (sizes.pop())  # new"
    )
    admission = _admit(vllm_copy)
    assert admission.release == RELEASE
    assert f"matches {RELEASE}" in admission.warning

    vllm_copy.edit(WORKER_UTILS, "(sizes.pop())", "sizes.pop() + 1")
    with pytest.raises(OverlayError, match=rf"against {RELEASE}: split-kv-allocation\. Run"):
        _admit(vllm_copy)
    assert _admit(vllm_copy, assume="0.34.0").release == "0.34.0"


def test_a_change_under_the_runner_is_refused_too(vllm_copy):
    vllm_copy.set_version("0.99.0")
    vllm_copy.edit("v1/worker/gpu_worker.py", "def _make_model_runner(", "def _new_runner(")
    with pytest.raises(OverlayError, match="none; changed under the runner: Worker"):
        _admit(vllm_copy)


def _fingerprint(tmp_path, symbol, **modules):
    (tmp_path / "vllm").mkdir(exist_ok=True)
    for name, code in modules.items():
        (tmp_path / "vllm" / f"{name}.py").write_text(code)
    return fingerprint(Symbols(Folder(tmp_path)), f"vllm.{symbol}")


def test_fingerprints_ignore_prose_and_layout_but_not_code(tmp_path):
    plain = _fingerprint(tmp_path, "a:f", a="def f(x, y=1) -> int:\n return g(x, f'{y}s', 0)")
    # Stored records hold these digests, so the method must never change within a format.
    assert plain == ("(x, y=1)", "e82cb5f5a509c243", "vllm.a:f")
    reworded = 'def f(x,\r\n y=1,) -> int:\r\n  """Doc."""\r\n  return g(x, f"{y}s", 0)  # why'
    assert _fingerprint(tmp_path, "a:f", a="\ufeff" + reworded) == plain
    for old, new in ("y=1", "y=2"), ("g(", "h("), ("}s", "}"), (", 0)", ", False)"):
        assert _fingerprint(tmp_path, "a:f", a=reworded.replace(old, new)).digest != plain.digest


def test_symbols_are_followed_through_re_exports_and_bases(tmp_path):
    modules = {
        "base": "class Base:\n def m(self, x): ...\ndef n(): ...",
        "mid": "from .base import Base as B\nclass C(B[int]): ...",
        "top": "try:\n from .mid import C\nexcept ImportError:\n pass\nfrom .top import loop",
    }
    assert _fingerprint(tmp_path, "top:C.m", **modules).signature == "(self, x)"
    for absent in "top:C.n", "top:Base", "top:loop", "nowhere:C":
        assert _fingerprint(tmp_path, absent) is None


@pytest.mark.serving
def test_the_stored_record_is_what_gate_generates(tmp_path):
    result = command("gate", RELEASE, "--json", "--output", tmp_path)
    record = json.loads(result.stdout)
    assert record == _stored(RELEASE), "run `make generate`"
    assert records.load_record(RELEASE, tmp_path) == records.load_record(RELEASE)
    assert record["torch"] == record["torch_npu"] == metadata.version("torch").partition("+")[0]
    assert "vllm.v1.worker.gpu_worker:Worker.init_device" in record["symbols"]
    assert "vllm.utils.torch_utils:set_random_seed" in record["imports"]


def test_gate_fetches_a_version_that_is_not_installed(tmp_path):
    other = next(release for release in records.supported_releases() if release != RELEASE)
    result = command("gate", other, "--json", "--output", tmp_path)
    assert json.loads(result.stdout) == _stored(other)


def test_gate_reads_a_wheel(tmp_path):
    site = installed_vllm().path
    with zipfile.ZipFile(tmp_path / "vllm.whl", "w") as wheel:
        for path in [*site.glob("vllm/**/*.py"), *site.glob("vllm-*.dist-info/METADATA")]:
            wheel.write(path, path.relative_to(site))
    result = command("gate", tmp_path / "vllm.whl", "--json", "--output", tmp_path)
    assert json.loads(result.stdout) == _stored(RELEASE)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda copy: copy.edit(WORKER_UTILS, "def allocate_kv", "def x"), ":allocate_kv_cache."),
        (lambda copy: copy.write(WORKER_UTILS, "def ("), "utils.py in"),
        (lambda copy: copy.write(WORKER_UTILS, " " * (MAX_FILE_BYTES + 1)), "over 16 MiB"),
        (lambda copy: copy.set_version("0.1.dev1"), "is not a release"),
        (lambda copy: (copy.path / "vllm").unlink(), "holds no vllm/ package"),
    ],
)
def test_gate_writes_nothing_for_a_release_that_it_cannot_cover(
    vllm_copy, tmp_path, damage, expected
):
    damage(vllm_copy)
    assert expected in refusal(command("gate", vllm_copy.path, "--output", tmp_path / "out"))
    assert not (tmp_path / "out").exists()


def test_gate_refuses_what_is_no_release(tmp_path):
    (tmp_path / "cut.whl").write_bytes(b"PK\x03\x04")
    assert "not a readable wheel" in refusal(command("gate", tmp_path / "cut.whl"))
    assert "is no version, and no such file" in refusal(command("gate", "latest"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"format": 3}', "Upgrade ascend-overlay"),
        ('{"format": 2', "is damaged"),
        ('{"format": 2, "symbols": {}, "imports": {}}', "lists no symbols"),
        ("[]", "is damaged"),
    ],
)
def test_a_record_that_cannot_be_read_says_what_to_do(tmp_path, monkeypatch, text, expected):
    monkeypatch.setattr(records, "RECORDS", tmp_path)
    (tmp_path / "1.0.0.json").write_text(text)
    with pytest.raises(OverlayError, match=expected):
        records.load_record("1.0.0", tmp_path)

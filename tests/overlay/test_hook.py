"""The `.pth` line and the import hook, in fresh interpreters."""

import json

import pytest

from ascend_overlay import settings
from tests.support.processes import BIN, last_line, overlay_on, python, refusal, run

LOADED = """
import json, sys
print(json.dumps(sorted(m for m in sys.modules if m.split(".")[0] in {})))
"""
OURS = LOADED.format(("ascend_overlay",))
INSTALL = """
import os, ascend_overlay.hook
os.environ["ASCEND_OVERLAY"] = "1"
ascend_overlay.hook.install()
"""


@pytest.mark.parametrize("value", [None, *settings.OFF, " OFF "])
def test_switched_off_start_up_imports_nothing_of_ours(value):
    assert last_line(OURS, env={} if value is None else {"ASCEND_OVERLAY": value}) == "[]"


@pytest.mark.parametrize("value", [*settings.ON, " True ", "mistyped"])
def test_switched_on_a_program_without_vllm_loads_only_the_hook(value):
    everything = "import sys; print(*sys.modules)"
    added = set(last_line(everything, env={"ASCEND_OVERLAY": value}).split())
    ours = {"ascend_overlay", "ascend_overlay.hook", "ascend_overlay.import_hooks"}
    assert added - set(last_line(everything).split()) == ours


def test_looking_for_vllm_does_not_switch_the_overlay_on():
    code = "import importlib.util; assert importlib.util.find_spec('vllm').origin"
    code += LOADED.format(("vllm", "torch", "wrapt"))
    assert last_line(code, env={"ASCEND_OVERLAY": "mistyped"}) == "[]"


@pytest.mark.serving
def test_switched_off_vllm_is_stock():
    code = """
from vllm import LLM, _cpu_ops
from vllm.platforms import current_platform
assert current_platform.is_unspecified()
assert _cpu_ops.gumbel_sample_cpu.__module__ == "vllm._cpu_ops"
"""
    assert last_line(code + OURS, env={"ASCEND_OVERLAY": "0"}) == "[]"


@pytest.mark.parametrize(
    ("env", "first"),
    [
        pytest.param(overlay_on(), "import vllm.v1.worker.cpu.attn_utils", id="importer-first"),
        pytest.param(
            overlay_on("sim-310p"),
            "import torch, transformers.models.llama.modeling_llama, vllm.ir",
            id="torch-and-transformers-first",
        ),
        pytest.param(
            {},
            "import vllm.ir, vllm.platforms, vllm.plugins\n"
            f"vllm.plugins.load_plugins_by_group('vllm.platform_plugins')\n{INSTALL}",
            id="hook-last",
        ),
    ],
)
def test_patches_apply_in_any_import_order_and_reach_importers(env, first):
    code = f"""
{first}
import pickle
from ascend_overlay.activation import active_overlay
patcher = active_overlay().patcher
patcher.apply_all()
assert patcher.applied() == patcher.patches
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON
from vllm.v1.engine.core_client import launch_core_engines
from vllm.v1.worker.cpu.attn_utils import allocate_kv_cache
assert type(current_platform).__name__ == "OverlayPlatform"
assert not HAS_TRITON
assert pickle.loads(pickle.dumps(allocate_kv_cache)) is allocate_kv_cache
launch = launch_core_engines.__closure__[0].cell_contents  # inside contextmanager
functions = allocate_kv_cache, apply_rotary_pos_emb, launch
print(*(function.__code__.co_filename.rpartition("/")[2] for function in functions))
"""
    found = last_line(code, env=env | {"CUDA_VISIBLE_DEVICES": ""})
    assert found == "split_kv_allocation.py transformers_rotary.py startup_refusals.py"


@pytest.mark.parametrize(
    "first",
    [
        "from vllm.platforms import current_platform",
        "import vllm.plugins; vllm.plugins.load_general_plugins()",
        "from vllm import LLM",
    ],
)
def test_installing_the_hook_after_vllm_chose_its_platform_is_refused(first):
    code = f"""
{first}
import atexit
from vllm import _cpu_ops
atexit.register(lambda: print(_cpu_ops.gumbel_sample_cpu.__module__))
{INSTALL}
"""
    result = python(code)
    assert "came too late: vLLM has already chosen UnspecifiedPlatform" in refusal(result)
    assert result.stdout.splitlines()[-1] == "vllm._cpu_ops"  # nothing was patched


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"ASCEND_OVERLAY": "ture"}, "ASCEND_OVERLAY='ture' is neither on nor off. Set it to"),
        ({"ASCEND_OVERLAY_DEVICE": "sim310p"}, "Did you mean sim-310p?"),
        ({"ASCEND_OVERLAY_DEVCE": "cpu"}, "Did you mean ASCEND_OVERLAY_DEVICE?"),
        ({"ASCEND_OVERLAY_SKIP": "norm-kernel"}, "Did you mean norm-kernels"),
        ({"ASCEND_OVERLAY_SKIP": "norm-kernels, host-ops"}, "host-ops is indispensable"),
        ({"ASCEND_OVERLAY_ASSUME_VLLM": "0.3.5"}, "names no supported release"),
        ({"VLLM_PLUGINS": ""}, "set VLLM_PLUGINS=ascend_overlay"),
        ({"VLLM_PLUGINS": "a, ascend_overlay"}, "set VLLM_PLUGINS=a,ascend_overlay"),
        ({"VLLM_TARGET_DEVICE": "CPU"}, "Unset it"),
    ],
)
def test_a_bad_setting_stops_vllm_serve_with_one_message(env, expected):
    assert expected in refusal(run(BIN / "vllm", "serve", "model", env=overlay_on() | env))


def test_a_refusal_stands_on_a_retry():
    code = """
        errors = []
        for _ in range(2):
            try:
                import vllm
            except Exception as error:
                errors.append(type(error).__name__)
        print(*errors)
    """
    assert last_line(code, env={"ASCEND_OVERLAY": "ture"}) == "OverlayError OverlayError"


def test_other_errors_keep_their_traceback():
    result = python("import vllm; 1 / 0", env=overlay_on(ASCEND_OVERLAY_SERVICE_PORT="80"))
    assert "Traceback" in result.stderr
    assert result.stderr.strip().endswith("ZeroDivisionError: division by zero")


def test_vllm_ascend_is_refused_unless_it_is_shut_out(tmp_path):
    folder = tmp_path / "vllm_ascend-0.1.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: vllm_ascend\nVersion: 0.1\n")
    (folder / "entry_points.txt").write_text(
        "[vllm.platform_plugins]\nascend = vllm_ascend:register"
    )
    env = overlay_on(PYTHONPATH=tmp_path)
    assert "pip uninstall vllm-ascend" in refusal(python("import vllm", env=env))
    code = "from vllm.platforms import current_platform as p; print(type(p).__name__)"
    assert last_line(code, env=env | {"VLLM_PLUGINS": "ascend_overlay"}) == "OverlayPlatform"


def test_an_unsupported_vllm_is_refused_before_it_runs(vllm_copy):
    vllm_copy.set_version("0.99.0")
    vllm_copy.edit("v1/worker/utils.py", "def allocate_kv_cache(", "def renamed(")
    vllm_copy.write("__init__.py", "raise SystemExit('vLLM ran')")
    message = refusal(python("import vllm", env=overlay_on(PYTHONPATH=vllm_copy.path)))
    assert "vLLM 0.99.0 is not supported. Supported: 0.34.0, 0.35.0." in message
    assert "split-kv-allocation" in message


def test_an_unlisted_vllm_with_known_code_runs_with_a_warning(vllm_copy):
    vllm_copy.set_version("0.1.dev1+g1a2b3c")
    result = python("import vllm", env=overlay_on(PYTHONPATH=vllm_copy.path))
    assert result.returncode == 0, result.stderr
    assert "vLLM 0.1.dev1+g1a2b3c is not a supported release, but" in result.stderr


def test_a_skipped_patch_is_left_out():
    code = """
        import json
        from vllm.ir import ops
        print(json.dumps(list(ops.rms_norm.impls)))
    """
    skipping = overlay_on(ASCEND_OVERLAY_SKIP=" Norm-Kernels,")
    assert "ascend_overlay" in json.loads(last_line(code, env=overlay_on()))
    assert "ascend_overlay" not in json.loads(last_line(code, env=skipping))


def test_a_child_forked_after_torch_has_run_does_not_hang():
    code = """
        import os, signal, torch
        from vllm.platforms import current_platform
        torch.set_num_threads(2)
        x = torch.ones(2000, 2000).exp()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            x.exp()
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert last_line(code, env=overlay_on()) == "0"

"""Runs the real quantizers on a CPU, each in an interpreter that has its packages.

`make quantizers modelslim` installs them. Each function quantizes the float model in `source`.
"""

import os
import shutil
import sys
from pathlib import Path
from unittest import mock

from tests.support.processes import ROOT, succeed

_QUANTIZERS, _MODELSLIM = (ROOT / ".venvs" / name for name in ("quantizers", "modelslim"))


def run_quantizer(name, source, folder):
    """Writes a checkpoint for each of the tool's recipes into `folder`."""
    # ModelSlim's folder has the older transformers that AutoAWQ needs too.
    paths = {"autoawq": [_MODELSLIM, _QUANTIZERS], "calibrator": [_MODELSLIM]}.get(
        name, [_QUANTIZERS]
    )
    assert all(path.is_dir() for path in paths), "Run `make quantizers modelslim`."
    env = {"PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT])), "HF_HUB_OFFLINE": 1}
    succeed(sys.executable, "-m", __name__, name, source, folder, env=env, cwd=folder)


def _calibration_tokens():
    import torch

    return torch.randint(16, 512, (8, 64), generator=torch.Generator().manual_seed(0))


def llmcompressor(source, folder):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from torch.utils.data import DataLoader

    tokens = _calibration_tokens()
    data = DataLoader([{"input_ids": row} for row in tokens])
    for scheme in "W8A8", "W4A16", "W4A16_ASYM", "FP8_BLOCK":
        modifier = GPTQModifier if scheme == "W4A16" else QuantizationModifier
        oneshot(
            model=str(source),
            recipe=modifier(targets="Linear", scheme=scheme, ignore=["lm_head"]),
            dataset=data if modifier is GPTQModifier else None,
            num_calibration_samples=len(tokens),
            output_dir=str(folder / scheme),
        )


def autoround(source, folder):
    """AutoGPTQ itself has no build for today's torch. This tool writes its format."""
    from auto_round import AutoRound

    for name, bits, sym in ("GPTQ-4-asymmetric", 4, False), ("GPTQ-8", 8, True):
        settings = {"bits": bits, "sym": sym, "group_size": 32, "disable_opt_rtn": True}
        tool = AutoRound(str(source), iters=0, device_map="cpu", **settings)
        tool.quantize_and_save(str(scratch := folder / "scratch"), format="auto_gptq")
        next(scratch.rglob("config.json")).parent.rename(folder / name)
        shutil.rmtree(scratch, ignore_errors=True)


def autoawq(source, folder):
    from transformers import activations

    # It imports a class that was renamed since, and a package that only fetches data sets.
    activations.PytorchGELUTanh = activations.GELUTanh
    sys.modules["datasets"] = mock.MagicMock(__spec__=activations.__spec__)
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    settings = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    tokens = _calibration_tokens()[:2].tolist()
    model.quantize(None, settings, calib_data=tokens, max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(str(folder / "AWQ"))


def calibrator(source, folder):
    """ModelSlim's older interface, which alone quantizes W4A8 by group."""
    from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig
    from torch.nn import Parameter
    from transformers import AutoModelForCausalLM

    for name, save_type in ("W4A8-packed", "ascendV1"), ("W4A8-unpacked", "safe_tensor"):
        model = AutoModelForCausalLM.from_pretrained(source, dtype="float32").eval()
        model.lm_head.weight = Parameter(model.lm_head.weight.clone())  # it cannot save a tied one
        groups = {"is_lowbit": True, "open_outlier": False, "group_size": 64}
        settings = QuantConfig(w_bit=4, a_bit=8, is_dynamic=True, mm_tensor=False, **groups)
        tool = Calibrator(model, settings)
        tool.run()
        tool.save(str(folder / name), save_type=[save_type])
        shutil.copy(source / "config.json", folder / name)


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))

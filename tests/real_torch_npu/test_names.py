"""Each name of torch_npu's in our source exists, and takes the arguments that we give it."""

import pytest

from tests.real_torch_npu.signatures import faults_in
from tests.real_torch_npu.source_uses import uses, uses_in_product

IMPORTS = "import torch, torch_npu; from functools import partial\n"


def test_the_real_package_has_all_that_we_use(with_card):
    found = uses_in_product()
    assert {use.name for use in found} >= {"torch_npu.npu.set_device", "torch_npu.npu_swiglu"}
    assert with_card("310p").on_card(faults_in, found) == []


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("torch_npu.npu_swiglue", "does not exist"),
        ("torch.npu.memory.reserved()", "does not exist"),
        ("from torch_npu import npu as card; card.open()", "does not exist"),
        ("torch_npu.npu.config.allow_internal_formats = True", "is no setting"),
        ("torch.npu.set_compile_mode(jit=False)", "unexpected keyword argument 'jit'"),
        ("torch_npu.npu.set_device()", "missing a required argument"),
        ("torch_npu.npu_rms_norm(x, y, 1, 2)", "too many positional"),
        ("torch_npu.npu_format_cast(x, format=29)", "acl_format"),
        ("partial(torch_npu._npu_flash_attention_v3, mask_kind=3)", "'mask_kind'"),
    ],
)
def test_a_wrong_use_is_found(with_card, source, fault):
    (found,) = with_card("310p").on_card(faults_in, uses(IMPORTS + source))
    assert fault in found

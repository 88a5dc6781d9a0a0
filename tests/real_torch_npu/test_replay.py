"""Every operator call that the simulator took, made again on the real torch_npu."""

from functools import cache

import pytest

from tests.real_torch_npu.replay import replay
from tests.real_torch_npu.source_uses import operators_in_devices

CHIPS = ("310p", "a2")


@pytest.fixture(scope="module")
def recorded(with_no_cann, checkpoint):
    @cache
    def record(chip):
        host = with_no_cann(f"sim-{chip}")
        # With and without a window, the A2's graphs hold both operators that they can update.
        with host.engine(checkpoint("gemma3" if chip == "a2" else "qwen3"), "Recording"):
            host.generate()
            return host.ask_worker("recorded_calls")

    return record


def first(calls, name):
    return min((call for call in calls if call.name == name), key=repr)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_real_operators_take_our_calls_and_answer_alike(recorded, with_card, chip):
    faults, with_meta = with_card(chip).on_card(replay, recorded(chip))
    assert not faults, "\n".join(faults)
    assert with_meta >= {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu"}  # they are found


def test_the_replay_covers_every_operator_that_the_devices_name(recorded):
    replayed = {call.name for chip in CHIPS for call in recorded(chip)}
    replayed.add("npu_matmul_compress_dequant")  # no simulator can; test_worker.py calls it
    assert replayed == operators_in_devices(), "add a shape to the selftest's"


@pytest.mark.parametrize("chip", CHIPS)
def test_any_misspelt_keyword_fails(recorded, with_card, chip):
    misspelt = {}
    for call in recorded(chip):
        for keyword, _ in call.keywords:
            keywords = [(name + "s" * (name == keyword), value) for name, value in call.keywords]
            misspelt[call.name, keyword] = call._replace(keywords=tuple(keywords))
    assert ("_npu_paged_attention", "scale_value") in misspelt
    faults, _ = with_card(chip).on_card(replay, list(misspelt.values()))
    assert sum(" on the card raised " in fault for fault in faults) == len(misspelt)


def test_a_result_of_another_shape_fails(recorded, with_card):
    call = first(recorded("310p"), "npu_swiglu")
    (rows, width), dtype = call.result
    wrong = call._replace(result=((rows, 2 * width), dtype))
    (on_card, on_meta), _ = with_card("310p").on_card(replay, [wrong])
    assert on_card.startswith(f"npu_swiglu on the card gave {call.result}")
    assert on_meta.startswith(f"npu_swiglu in its meta kernel gave {call.result}")


def test_a_strided_output_fails(recorded, with_card):
    call = first(recorded("310p"), "_npu_paged_attention")
    keywords = dict(call.keywords)
    out = keywords["out"]
    keywords["out"] = out._replace(strides=tuple(2 * stride for stride in out.strides))
    strided = call._replace(keywords=tuple(keywords.items()))
    (fault,), _ = with_card("310p").on_card(replay, [strided])
    assert "contiguous" in fault.partition("\n")[0]

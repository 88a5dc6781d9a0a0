import pytest

from ascend_overlay.simulator.settings import (
    MEMORY_GIB,
    MISSING_OPS,
    VISIBLE_CARDS,
    WRONG_OPS,
    Settings,
    read_settings,
    visible_cards,
)


@pytest.mark.parametrize("environ", [{}, {MEMORY_GIB: " ", MISSING_OPS: ""}])
def test_defaults(environ):
    assert read_settings(environ) == Settings(4 * 2**30, frozenset(), frozenset())


def test_values_may_have_stray_spaces_and_commas():
    settings = read_settings({MEMORY_GIB: " 0.5 ", MISSING_OPS: "npu_swiglu, npu_rms_norm,"})
    assert settings == Settings(2**29, frozenset({"npu_swiglu", "npu_rms_norm"}), frozenset())


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "1e308", "4GiB"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(ValueError, match=f"{MEMORY_GIB} is '{text}'. Allowed: a positive number"):
        read_settings({MEMORY_GIB: text})


@pytest.mark.parametrize("variable", [MISSING_OPS, WRONG_OPS])
def test_an_unknown_operator_is_refused_with_the_nearest_name(variable):
    with pytest.raises(ValueError, match=r"'swiglu'.*Allowed: .*Did you mean 'npu_swiglu'"):
        read_settings({variable: "npu_rms_norm,swiglu"})


@pytest.mark.parametrize(
    ("text", "cards"), [("3, 5", [3, 5]), ("", []), ("1,x,2", [1]), ("1,1", [1]), ("8", [])]
)
def test_visible_cards(text, cards):
    assert visible_cards({VISIBLE_CARDS: text}) == cards

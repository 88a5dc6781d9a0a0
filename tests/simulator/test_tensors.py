import copy
import pickle

import pytest
import torch
from torch.nn import functional

from tests.simulator.cases import halves

pytestmark = pytest.mark.usefixtures("torch_npu")


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: 1 - x.t()[1:] * 2,
        lambda x: x % 0.3,
        lambda x: x.long() & 1,
        lambda x: x * torch.tensor(2.0),
        lambda x: x[torch.tensor([2, 0])],
        lambda x: x.index_put_((x.argmax(0),), torch.tensor(5.0)),
        lambda x: x.sort().indices,
        lambda x: x.resize_(40)[:16],
        lambda x: torch.cat([x, x]).softmax(-1),
        lambda x: torch.add(x, x, out=x.new_empty(0)),
        lambda x: torch.arange(4, device=x.device) + x,
        lambda x: torch.polar(x.abs(), x).conj() * 2,
        lambda x: torch.bmm(x.half()[None], x.half()[None]),
        lambda x: torch.mm(x.half(), x.half(), out=x.half()),
        lambda x: functional.conv2d(x[None, None], x[None, None]),
        lambda x: functional.layer_norm(x, [4]),
        lambda x: x.to("cpu", non_blocking=True).to(x.device, non_blocking=True),
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_device_computes_what_the_host_does(compute, mode):
    x = torch.randn(4, 4)
    with mode():
        result = compute(x.npu())
        assert result.device == torch.device("npu", 0)
        torch.testing.assert_close(result.cpu(), compute(x))


def test_views_share_memory_and_deep_copies_do_not():
    x = torch.zeros(2, 2, device="npu")
    duplicate = copy.deepcopy(x)
    x[1].add_(1)
    assert (x.tolist(), duplicate.tolist()) == ([[0, 0], [1, 1]], [[0, 0], [0, 0]])


def test_fresh_memory_is_poisoned(torch_npu):
    x = torch.empty(3, 2, device="npu")
    cache = torch_npu.empty_with_format((16, 16), dtype=torch.float16, device="npu", acl_format=29)
    for tensor in (x, torch.empty_like(x.t()), cache):
        assert tensor.isnan().all()
    assert torch.empty(1, dtype=torch.int32, device="npu").item() == 2**31 - 1


def test_a_bfloat16_checkpoint_loads_into_float16():
    weight = torch.randn(4).bfloat16()
    assert torch.equal(halves(4).npu().copy_(weight).cpu(), weight.half())
    assert torch.equal(weight.to("npu", torch.float16).cpu(), weight.half())


def test_a_cast_to_float64_gives_float32():
    with pytest.warns(UserWarning, match="no float64"):
        assert halves(2).npu().double().dtype == torch.float32


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: torch.zeros(2, dtype=torch.bfloat16, device="npu"), "aten::empty: .*bfloat16"),
        (lambda x: x.cpu().bfloat16().npu(), "aten::_to_copy: .*no bfloat16"),
        (lambda x: x.bfloat16(), "aten::_to_copy: .*no bfloat16"),
        (lambda x: x.view(torch.bfloat16), "aten::view: .*no bfloat16"),
        (lambda x: x.sum(0, dtype=torch.bfloat16), "aten::sum: .*no bfloat16"),
        (lambda x: x.cpu().double().npu() * 2, "aten::mul: .*float64"),
        (lambda x: x + x.cpu(), "aten::add: .*`other` is on the host"),
        (lambda x: torch.cat([x, x.cpu()]), "aten::cat: .*same device"),
        (lambda x: x.cpu()[x > 0], "aten::index: .*`self` is on the host"),
        (lambda x: torch.tensor(1.0).add_(x.sum()), "aten::add_: .*same device"),
        (lambda x: functional.embedding(torch.tensor([0]), x), "`index` is on the host"),
        (lambda x: x @ x.float(), "same dtype"),
        (lambda x: x.cpu().to("npu:1"), "no npu:1"),
        (lambda x: torch.npu.set_device(1), "no npu:1"),
    ],
)
def test_misuse_is_refused(misuse, message):
    x = halves(2, 2).npu()
    with pytest.raises(RuntimeError, match=message):
        misuse(x)


def test_numpy_cannot_see_the_device():
    with pytest.raises(TypeError, match="npu"):
        halves(2).npu().numpy()


def test_the_device_has_its_own_random_numbers():
    host_state = torch.get_rng_state()
    draws = []
    for _ in range(2):
        torch.npu.manual_seed_all(7)
        draws.append(torch.randn(4, device="npu").tolist())
    generator = torch.Generator("npu").manual_seed(7)
    assert isinstance(generator, torch.Generator)
    assert draws[0] == draws[1] == torch.randn(4, device="npu", generator=generator).tolist()
    assert torch.equal(torch.get_rng_state(), host_state)

"""PyTorch tensors in and out."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import pad
from torch.utils._python_dispatch import TorchDispatchMode

import abut

pytestmark = pytest.mark.usefixtures("route")


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int64, torch.float16, torch.bfloat16, torch.complex64]
)
def test_plain_tensors(dtype, route, launches):
    tensors = [(torch.rand(5, 7, 40) * 3).to(dtype)[1:, :, ::2] for _ in range(3)]
    assert_equal(abut.concatenate(tensors, -1), torch.cat(tensors, -1))
    assert_equal(abut.stack(tensors, 1), torch.stack(tensors, 1))
    assert len(launches) == 2 * (route in ("kernels", "unplanned", "at once"))


@pytest.mark.parametrize("name", ["hstack", "vstack", "dstack", "column_stack"])
@pytest.mark.parametrize("shape", [(), (3,), (3, 4)])
def test_named_stacks(name, shape):
    tensors = [torch.rand(shape) for _ in range(2)]
    assert_equal(getattr(abut, name)(tensors), getattr(torch, name)(tensors))


def test_promotion_is_pytorchs():
    for other in (torch.zeros(0), torch.ones(2, dtype=torch.bfloat16), torch.ones(2).bool()):
        tensors = [torch.arange(5), other]
        assert_equal(abut.concatenate(tensors), torch.cat(tensors))
    assert_equal(abut.stack([torch.arange(5)], dtype=torch.float32), torch.arange(5.0)[None])


def test_an_empty_vector_stands_for_any_rank():
    tensors = [torch.zeros(0, dtype=torch.bfloat16), torch.zeros(1, 8, 0, 78, dtype=torch.bfloat16)]
    assert abut.concatenate(tensors, -2).shape == (1, 8, 0, 78)
    assert abut.concatenate(tensors, -2, dtype=torch.float32).shape == (1, 8, 0, 78)


@pytest.mark.parametrize("shape", [(2, 8, 5, 6), (1, 8, 5, 6), (2, 8, 1, 6)])
@pytest.mark.parametrize("axis", range(4))
def test_channels_last_is_kept(shape, axis):
    tensor = torch.rand(shape).half().contiguous(memory_format=torch.channels_last)
    joined = abut.concatenate([tensor, tensor], axis)
    assert_equal(joined, torch.cat([tensor, tensor], axis))
    assert joined.is_contiguous(memory_format=torch.channels_last)
    assert abut.concatenate([tensor, tensor], axis, order="C").is_contiguous()
    assert abut.concatenate([tensor, tensor.contiguous()], axis).is_contiguous()
    part = abut.split(joined, 2, axis, copy=True)[1]
    assert part.is_contiguous(memory_format=torch.channels_last)


def test_gradients_flow():
    plain, leaf = torch.ones(3), torch.ones(2, requires_grad=True)
    (abut.concatenate([plain, leaf]) * torch.arange(5)).sum().backward()
    abut.stack([plain, leaf], pad="end").sum().backward()
    abut.split(leaf, 2, copy=True)[0].sum().backward()
    assert leaf.grad.tolist() == [5, 5]
    with torch.no_grad():
        assert not abut.concatenate([plain, leaf]).requires_grad


def placed(parts):
    whole = torch.full((5, 7), 9.0, dtype=torch.float64)
    whole[:2, 1:4], whole[3:4, 2:7] = parts
    return whole


@pytest.mark.parametrize(
    ("ours", "pytorchs"),
    [
        (
            lambda x: abut.concatenate(x, pad="center", fill=9, dtype=torch.float64),
            lambda x: torch.cat([pad(x[0], (1, 1), value=9), x[1]]).double(),
        ),
        (
            lambda x: abut.stack([*x, x[0][:0]], -2, pad="end"),
            lambda x: torch.stack(
                [pad(x[0], (0, 2)), pad(x[1], (0, 0, 0, 1)), torch.zeros(2, 5)], 1
            ),
        ),
        (lambda x: abut.assemble(x, [(0, 1), (3, 2)], shape=(5, 7), fill=9, dtype="f8"), placed),
        (
            lambda x: abut.concatenate([x[0], x[1][:, :3]], out=torch.empty(3, 3).double()),
            lambda x: torch.cat([x[0], x[1][:, :3]]).double(),
        ),
        (
            lambda x: abut.concatenate(
                [x[0][0], abut.Quantized(torch.tensor([7]).byte(), abut.Quant(0.5, 1)), x[1][0]],
                dtype=torch.float32,
            ),
            lambda x: torch.cat([x[0][0], torch.tensor([3.0]), x[1][0]]),
        ),
        (
            lambda x: torch.cat(
                [*abut.split(x[0], [1, -1], 1), *abut.split(x[1].T, [4, 2])[0].view(1, 2, 2)], 1
            ),
            lambda x: torch.cat([x[0], x[1][0, :4].view(2, 2)], 1),
        ),
    ],
)
def test_gradients_with_options_are_pytorchs(ours, pytorchs):
    leaves = [torch.rand(shape, requires_grad=True) for shape in ((2, 3), (1, 5))]
    found, expected = ours(leaves), pytorchs(leaves)
    assert_equal(found, expected)
    weights = torch.rand_like(expected)
    gradients = (torch.autograd.grad(one, leaves, weights) for one in (found, expected))
    assert_equal(*gradients)


class ElementCount(TorchDispatchMode):
    """Of every new tensor."""

    total = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.total += result.numel()
        return result


@pytest.mark.parametrize(
    "join",
    [
        lambda x: abut.concatenate(x, dtype=torch.float64),
        lambda x: abut.stack([*x, x[0][1:]], pad="end"),
        lambda x: abut.assemble(x, [(11 * index,) for index in range(len(x))], fill=0),
        lambda x: torch.cat(abut.split(torch.cat(x), len(x))),
        lambda x: torch.cat(abut.split(torch.cat(x), len(x), copy=True)),
    ],
)
def test_the_backward_pass_is_linear(join):
    joined = join([torch.ones(10, requires_grad=True) for _ in range(100)])
    with ElementCount() as elements:
        joined.sum().backward()
    assert elements.total < 10 * joined.numel()


def test_casts_of_tensors_ignore_numpys_error_state():
    tensor = torch.tensor([1e6, 1e-12])
    with np.errstate(all="raise"):
        assert_equal(abut.concatenate([tensor], dtype=torch.float16), tensor.half())


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_transforms_see_the_join():
    def twice(tensor):
        return abut.concatenate([tensor, tensor])

    tensor = torch.rand(3, 4)
    assert_equal(torch.vmap(twice)(tensor), torch.cat([tensor, tensor], 1))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(twice(forward_ad.make_dual(tensor, tensor * 2))).tangent
    assert_equal(tangent, twice(tensor * 2))


def test_lazy_bits_are_honoured():
    numbers = torch.rand(6, dtype=torch.complex64)
    for pair in ([numbers, numbers.conj()], [numbers.imag, numbers.conj().imag]):
        assert_equal(abut.concatenate(pair), torch.cat(pair))
        assert_equal(abut.stack(pair, pad="end"), torch.stack(pair))
    out = torch.zeros(6, dtype=torch.complex64).conj()
    assert_equal(abut.concatenate([numbers], out=out), numbers)


def test_special_tensors_go_to_pytorch():
    class Tagged(torch.Tensor):
        pass

    dense = torch.eye(3)
    for special in (dense.to_sparse(), dense.as_subclass(Tagged), dense.to(torch.float8_e5m2)):
        assert_equal(abut.concatenate([special, special]), torch.cat([special, special]))
    assert abut.stack([dense.to("meta")] * 2).device.type == "meta"


def test_out_is_written_in_place_and_autograd_notices():
    out, weight = torch.zeros(4), torch.ones(4, requires_grad=True)
    loss = (weight * out).sum()
    assert abut.concatenate([torch.ones(2), torch.ones(2) * 2], out=out) is out
    assert out.tolist() == [1, 1, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(abut.ShapeError, match="broadcast"):
        abut.concatenate([torch.ones(2)], out=torch.zeros(1).expand(2))


def test_inference_mode(route, launches):
    with torch.inference_mode():
        out = torch.zeros(4)
        assert abut.concatenate([torch.ones(2)] * 2, out=out).tolist() == [1] * 4
    assert len(launches) == (route in ("kernels", "unplanned", "at once"))


def test_arrays_and_tensors_do_not_mix():
    tensor = torch.ones(2)
    array = tensor.numpy()
    for inputs, out in [
        ([tensor, array], None),
        ([array, tensor], None),
        ([array], tensor),
        ([tensor], array),
    ]:
        with pytest.raises(abut.DTypeError, match="all to be tensors, or none"):
            abut.concatenate(inputs, out=out)


def test_errors_name_the_input():
    with pytest.raises(abut.ShapeError, match=r"input 1 has shape \(3,\)"):
        abut.stack([torch.ones(2), torch.ones(3)])


@pytest.mark.parametrize("copy", [False, True])
def test_splits_have_numpys_meaning(copy):
    tensor = torch.rand(6, 4).bfloat16()
    found = [*abut.split(tensor, 2, copy=copy), *abut.unstack(tensor, axis=1, copy=copy)]
    for part, expected in zip(found, [tensor[:3], tensor[3:], *tensor.T], strict=True):
        assert_equal(part, expected)
        assert (part.untyped_storage().data_ptr() == tensor.data_ptr()) != copy


def test_quantized_tensors():
    inputs = [abut.Quantized(torch.tensor([10], dtype=torch.uint8), abut.Quant(s)) for s in (1, 2)]
    assert_equal(abut.concatenate(inputs, dtype=torch.float32), torch.tensor([10.0, 20.0]))
    assert_equal(abut.concatenate(inputs).values, torch.tensor([5, 10], dtype=torch.uint8))

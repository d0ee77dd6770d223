"""Joins and models on other libraries' arrays, where they live."""

import numpy as np
import pytest
from oracle import assert_close, expected, model_of, node, normal, weights
from support import assert_same, random_array

import abut
from abut.joins.policy import Policy, policy


class OfPyOpenCl:
    def __init__(self, require):
        require("opencl")
        import pyopencl.array

        self.arrays, self.kind = pyopencl.array, pyopencl.array.Array
        self.queue = pyopencl.CommandQueue(pyopencl.create_some_context(interactive=False))

    def put(self, array):
        return self.arrays.to_device(self.queue, array)

    def get(self, array):
        return array.get()


class OfTorch:
    def __init__(self, require):
        require("cuda")
        self.torch = pytest.importorskip("torch")
        self.kind = self.torch.Tensor

    def put(self, array):
        return self.torch.from_numpy(array).cuda()

    def get(self, tensor):
        return tensor.cpu().numpy()


class OfCuPy:
    def __init__(self, require):
        require("cuda")
        cupy = pytest.importorskip("cupy")
        self.put, self.get, self.kind = cupy.asarray, cupy.asnumpy, cupy.ndarray


@pytest.fixture(autouse=True)
def _never_left_to_pytorch():
    with policy.replaced_by(Policy(tiny=-1, few_tensors=0)):
        yield


@pytest.fixture(params=[OfPyOpenCl, OfTorch, OfCuPy])
def library(request, require):
    return request.param(require)


@pytest.fixture
def torch(require):
    return OfTorch(require).torch


def test_joins_give_the_same_kind_without_a_wait(library, queued):
    arrays = [random_array((300, width), "f2", width) for width in (511, 0, 65, 1)]
    placed = list(map(library.put, arrays))
    whole = abut.concatenate([x[:, 1:] for x in placed], 1)
    parts = abut.split(whole, [510], 1, copy=True)
    padded = abut.stack(placed, pad="end", fill=2, dtype=np.float32)
    assert len(queued) == 3 and {type(x) for x in (whole, *parts, padded)} == {library.kind}
    assert_same(library.get(whole), np.concatenate([x[:, 1:] for x in arrays], 1))
    assert_same(library.get(parts[1]), arrays[2][:, 1:].copy())
    assert_same(library.get(padded), abut.stack(arrays, pad="end", fill=2, dtype=np.float32))


def test_out_is_written_in_place_even_over_an_input(library):
    values = library.put(np.arange(4000))
    assert abut.concatenate([values[1000:], values[:1000]], out=values) is values
    assert_same(library.get(values), np.roll(np.arange(4000), -1000))


def test_quantized(library):
    arrays = [abut.Quantized(random_array(99, "u1"), abut.Quant(scale)) for scale in (0.1, 0.3)]
    result = abut.stack([abut.Quantized(library.put(x.values), x.quant) for x in arrays])
    assert_same(library.get(result.values), abut.stack(arrays).values)


def test_mixed_devices_are_an_error(library):
    array = random_array(9)
    other = library.torch.from_numpy(array) if type(library) is OfTorch else array
    for inputs in ([library.put(array), other], [other, library.put(array)]):
        with pytest.raises(abut.DeviceError, match="input 1 is"):
            abut.stack(inputs)


@pytest.mark.parametrize("of", [OfTorch, OfCuPy])
def test_models_take_and_give_device_tensors(of, require, queued):
    library, x = of(require), normal(2, 4, 9, 7)
    proto = model_of([node("Conv", "x w", "y")], {"x": x}, "y", {"w": weights(8, 4, 3, 3)})
    model, placed = abut.load(proto, device="cuda"), library.put(x)
    model(placed)
    queued.clear()
    result = model(placed)
    assert "wait" not in queued and type(result) is library.kind
    assert_close({"y": library.get(result)}, expected(proto, {"x": x}))


def test_joins_and_models_follow_the_current_stream(torch):
    model = abut.load(model_of([node("Neg", "x", "y")], {"x": normal(2, 999)}, "y"), device="cuda")
    x = torch.zeros(999, device="cuda")
    model(abut.stack([x, x]))
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        result = model(abut.stack([x, x]))
        assert not stream.query()
        assert result.eq(-1).all()


@pytest.mark.parametrize("count", [3, 3000, 10_000])
def test_a_captured_join_outlives_its_tables(count, torch, queued):
    rows = list(torch.zeros(count, 128, device="cuda"))
    others, graph = [row + 1 for row in rows], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = abut.stack(rows[::-1])
    assert len(queued[0]) == 1 + count // 4000
    abut.stack(others)
    policy.programs.clear()
    rows[0].fill_(7)
    graph.replay()
    assert result[-1].eq(7).all() and not result[:-1].any()


def test_gradients_and_special_tensors_are_left_to_pytorch(torch):
    x = torch.ones(5, device="cuda", requires_grad=True)
    abut.stack([x, 2 * x], pad="end").sum().backward()
    assert x.grad.eq(3).all()
    z = torch.tensor([1j], device="cuda")
    assert abut.concatenate([z, z.conj()]).tolist() == [1j, -1j]


@pytest.mark.slow
def test_offsets_beyond_32_bits(torch):
    parts = [torch.full((32_769, 65_536), n, dtype=torch.int8, device="cuda") for n in (1, 2)]
    for axis in (0, 1):
        assert torch.equal(abut.concatenate(parts, axis), torch.cat(parts, axis))
    assert torch.equal(abut.stack(parts, 2), torch.stack(parts, 2))

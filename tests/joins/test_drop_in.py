"""NumPy's own tests and PyTorch's own samples, from the installed packages, through every path."""

import functools
import importlib
import inspect
import itertools
import warnings

import numpy as np
import pytest
import torch
from support import run_python

import abut

NAMES = [
    "concatenate",
    "stack",
    "hstack",
    "vstack",
    "dstack",
    "column_stack",
    "split",
    "unstack",
    "tile",
    "repeat",
]
NUMPYS_TESTS = {
    "_core.tests.test_shape_base": (
        "TestHstack TestVstack TestConcatenate test_stack test_stack_out_and_dtype test_unstack"
    ),
    "lib.tests.test_shape_base": "TestColumnStack TestDstack TestSplit TestTile",
    "_core.tests.test_multiarray": "TestRepeat",
}


def numpys_tests():
    for name, wanted in NUMPYS_TESTS.items():
        module = importlib.import_module(f"numpy.{name}")
        for found in map(module.__getattribute__, wanted.split()):
            tests = [found]
            if inspect.isclass(found):
                tests = [getattr(found(), x) for x in vars(found) if x.startswith("test")]
            for test in tests:
                marks = getattr(test, "pytestmark", [])
                if not any(mark.name == "slow" for mark in marks):
                    yield pytest.param(module, test, marks, id=test.__qualname__)


def arguments_of(marks):
    tables = []
    for mark in (mark for mark in marks if mark.name == "parametrize"):
        names, rows = mark.args
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        tables.append([dict(zip(names, x if names[1:] else [x], strict=True)) for x in rows])
    return [functools.reduce(dict.__or__, parts, {}) for parts in itertools.product(*tables)]


@pytest.mark.parametrize(("module", "test", "marks"), numpys_tests())
def test_numpys_own(module, test, marks, route, monkeypatch):
    """They check the kind of each error. Its words are abut's own."""
    for name, owner in itertools.product(NAMES, (np, module)):
        monkeypatch.setattr(owner, name, getattr(abut, name), raising=False)
    raises = pytest.raises
    monkeypatch.setattr(pytest, "raises", lambda kind, *x, match=None: raises(kind, *x))
    monkeypatch.setattr(
        module, "assert_raises_regex", lambda kind, _, *x, **y: raises(kind, *x, **y), False
    )
    for arguments in arguments_of(marks):
        test(**arguments)


OURS = {
    "cat": abut.cat,
    "stack": abut.stack,
    "hstack": abut.hstack,
    "vstack": abut.vstack,
    "dstack": abut.dstack,
    "column_stack": abut.column_stack,
    "unbind": lambda x, dim=0: abut.unstack(x, dim=dim),
    "tile": abut.tile,
    "repeat_interleave": lambda x, repeats, dim=None, output_size=None: abut.repeat(
        x, repeats, dim
    ),
}


@functools.cache
def opinfos():
    """To import them freezes some of PyTorch's flags, which no other test sets."""
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.name: info for info in op_db}


def assert_alike(found, wanted):
    if isinstance(wanted, tuple):
        for pair in zip(found, wanted, strict=True):
            assert_alike(*pair)
        return
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert (found.stride(), found.requires_grad) == (wanted.stride(), wanted.requires_grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", OURS)
def test_pytorchs_samples(name, dtype, route):
    info = opinfos()[name]
    samples = [
        *info.reference_inputs("cpu", dtype),
        *info.sample_inputs("cpu", torch.float32, True),
    ]
    for sample in [*samples, *(one.noncontiguous() for one in samples)]:
        ours, theirs = (x(sample.input, *sample.args, **sample.kwargs) for x in (OURS[name], info))
        assert_alike(ours, theirs)


@pytest.mark.parametrize("name", ["cat", "stack", "hstack", "vstack", "dstack", "column_stack"])
def test_pytorchs_errors(name, route):
    """But for an `out` that overlaps an input, which abut handles."""
    info = opinfos()[name]
    for error in info.error_inputs("cpu") if info.error_inputs_func else ():
        sample = error.sample_input
        if "single memory location" not in error.error_regex:
            with pytest.raises(error.error_type):
                OURS[name](sample.input, *sample.args, **sample.kwargs)


def test_strides_are_pytorchs_for_any_layout(route):
    generator = np.random.default_rng(0)
    for _ in range(150):
        rank = generator.integers(2, 6)
        shape, orders = generator.choice([1, 2, 3], rank), [[0, *range(2, rank), 1]] * 3
        orders += [range(rank), generator.permutation(rank)]
        tensors = [
            torch.empty_permuted(shape.tolist(), list(orders[generator.integers(5)])).random_(9)
            for _ in range(generator.integers(1, 3))
        ]
        axis = int(generator.integers(rank + 1))
        assert_alike(abut.stack(tensors, dim=axis), torch.stack(tensors, axis))
        assert_alike(abut.cat(tensors, axis % rank), torch.cat(tensors, axis % rank))
        out = torch.empty(0)
        assert abut.cat(tensors, axis % rank, out=out) is out
        assert_alike(out, torch.cat(tensors, axis % rank, out=torch.empty(0)))


def test_order_k_keeps_what_the_inputs_share(route):
    keys = torch.rand(2, 5, 3, 8).transpose(1, 2)
    assert abut.cat([keys, keys], 2).is_contiguous()
    assert abut.cat([keys, keys], 2, order="K").transpose(1, 2).is_contiguous()


def test_spellings_of_the_axis():
    x = torch.rand(2, 3)
    for result in (abut.cat([x, x], dim=1), abut.cat([x, x], axis=1), abut.concat([x, x], dim=-1)):
        assert_alike(result, torch.cat([x, x], 1))
    with pytest.raises(abut.ArgumentError, match="only one of them"):
        abut.stack([x], 1, dim=2)
    with pytest.raises(TypeError, match="count of parts"):
        abut.split(x, 1, dim=0)
    with pytest.raises(TypeError, match="no keyword 'dims'"):
        abut.cat([x], dims=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.cat([x, x.T]),
        lambda m, x: m.cat([x, x[0]]),
        lambda m, x: m.cat([x], 2),
        lambda m, x: m.cat([x[0, 0]]),
        lambda m, x: m.cat([x, 1]),
        lambda m, x: m.cat([]),
        lambda m, x: m.stack([]),
        lambda m, x: m.stack([x, x[:1]], dim=1),
        lambda m, x: m.cat([x], out=torch.empty(0, dtype=torch.int32)),
        lambda m, x: m.cat([x], out=torch.empty(1).expand(2, 3)),
    ],
)
def test_errors_are_caught_as_pytorchs_are(call, route):
    with pytest.raises((RuntimeError, ValueError, TypeError, IndexError)) as theirs:
        call(torch, torch.ones(2, 3))
    with pytest.raises(type(theirs.value)) as ours:
        call(abut, torch.ones(2, 3))
    assert isinstance(ours.value, abut.Error)


@pytest.mark.parametrize("length", [3, 100_000])
def test_every_result_can_be_resized_and_so_can_the_inputs_still(length, route):
    x = torch.arange(length * 2.0).reshape(2, length).clone()
    for _ in range(3):
        results = [abut.cat([x, x]), abut.cat([x.T, x.T]), abut.stack([x, x[:1]], pad="end")]
        results += [*abut.split(x, 2, 0, copy=True), abut.tile(x, 2), abut.collate([x, x])]
        for result in results:
            values = result.flatten().clone()
            assert torch.equal(result.resize_(2 * len(values))[: len(values)], values)
    x.resize_(4 * length)


@pytest.mark.parametrize("count", [np.uint8(2), np.int16(4), True])
@pytest.mark.parametrize("name", ["repeat", "tile"])
def test_a_count_of_a_narrow_type(name, count):
    x = np.arange(400_000).reshape(20, -1)
    found, wanted = getattr(abut, name)(x, count), getattr(np, name)(x, int(count))
    np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16"])
def test_copies_are_numpys(dtype, route):
    generator = np.random.default_rng(0)
    for shape in ((7,), (5, 9, 3), (2, 1, 70)):
        for x in (base := generator.integers(0, 99, shape).astype(dtype), base.T, base[::-1]):
            calls = [("ascontiguousarray", None), ("ascontiguousarray", "c8"), ("tile", 3)]
            calls += [("tile", (2, 1, 1, 2)), ("tile", 0), ("repeat", 2), ("repeat", 3, 0)]
            for name, *how in [*calls, ("repeat", 2, -1), ("repeat", [2] * len(x), 0)]:
                found, wanted = (getattr(library, name)(x, *how) for library in (abut, np))
                np.testing.assert_array_equal(found, wanted, strict=True)
                assert (found is x) == (wanted is x)
                assert found.flags.c_contiguous or not wanted.flags.c_contiguous


def test_copies_on_a_gpu(gpu):
    x = np.arange(24, dtype="f4").reshape(2, 3, 4)
    there = abut.to_device(x, gpu).transpose(2, 0, 1)
    for name, *how in (("ascontiguousarray",), ("tile", (2, 1)), ("repeat", 3, 1), ("repeat", 2)):
        wanted = getattr(np, name)(x.transpose(2, 0, 1), *how)
        np.testing.assert_array_equal(getattr(abut, name)(there, *how).numpy(), wanted, strict=True)


class Joins(torch.nn.Module):
    def __init__(self, has_shapes):
        super().__init__()
        self.has_shapes = has_shapes

    def forward(self, x):
        many = abut.cat([x + n for n in range(40)], dim=1)
        found = [many, abut.stack([x, x], dim=-1), abut.hstack([x, x]), abut.vstack([x, x])]
        found += [abut.concatenate([x, x], None), abut.cat([x], dtype=torch.float64, order="C")]
        found += [abut.tile(x, 2), abut.repeat(x, 2, 0), abut.ascontiguousarray(x.T)]
        found += [abut.split(x, 2, copy=True)[1], abut.unstack(x, dim=1)[0]]
        if self.has_shapes:
            found.append(abut.stack([x, x[:1]], pad="start", fill=7))
        return found


@pytest.mark.parametrize("way", ["compile", "export", "fx"])
def test_tracers_see_pytorchs_own_calls(way, kernels):
    module, x = Joins(has_shapes=way != "fx"), torch.rand(4, 3)
    wanted = module(x)
    traced = {
        "compile": lambda: torch.compile(module, fullgraph=True, backend="aot_eager"),
        "export": lambda: torch.export.export(module, (x + 1,)).module(),
        "fx": lambda: torch.fx.symbolic_trace(module),
    }[way]()
    torch.testing.assert_close(traced(x), wanted, rtol=0, atol=0)


def test_a_function_mode_sees_the_call(kernels):
    seen, x = [], torch.rand(4, 3)

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    abut.cat([x, x])
    with Watcher():
        abut.cat([x, x]), abut.stack([x, x])
    assert [one for one in seen if one in (torch.cat, torch.stack)] == [torch.cat, torch.stack]


def test_assigned_over_the_libraries_own():
    run_python("""
        import abut, numpy as np, torch
        for name in "concatenate stack hstack vstack tile repeat ascontiguousarray".split():
            setattr(np, name, getattr(abut, name))
        torch.cat, torch.stack = abut.cat, abut.stack

        def twice(x):
            return torch.cat([x, x + 1], dim=0)

        assert torch.compile(twice, fullgraph=True, backend="aot_eager")(torch.zeros(1)).sum() == 1
        for size in (2, 1 << 22, 1 << 22, 3):
            x = np.ones((size, 2), "f4")
            assert np.concatenate([x, x[:, ::-1]], axis=1).sum() == 4 * size
            assert np.stack([x, x[:1]], pad="center").sum() == 2 * size + 2
            assert np.tile(x, 2).shape == np.repeat(x, 2, 1).shape == (size, 4)
            assert twice(torch.zeros(size, requires_grad=size < 3)).sum() == size
            assert torch.stack([torch.ones(size)] * 2, dim=1).shape == (size, 2)
        graph = abut.Graph()
        graph.output(graph.concat([graph.input("x", (1, 2))] * 2), "y")
        assert abut.load(graph)(x[:1]).shape == (1, 4)
    """)

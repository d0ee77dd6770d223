"""Plans: checked from descriptions, run on matching arrays only."""

import numpy as np
import pytest
import torch
from support import assert_same, random_array

import abut
from abut import Quant, Quantized, Spec

pytestmark = pytest.mark.usefixtures("route")

CASES = [
    (abut.concatenate, [(2, 3), (2, 5)], {"axis": -1}),
    (abut.concatenate, [(2, 3), (4,)], {"axis": None}),
    (abut.concatenate, [(1, 4, 4), (2, 1, 3)], {"pad": "center", "fill": 7}),
    (abut.stack, [(2, 3)] * 3, {"axis": -2}),
    (abut.stack, [(), ()], {}),
    (abut.assemble, [(2, 2), (1, 1)], {"origins": [(0, 0), (2, 3)], "fill": 1}),
]


@pytest.mark.parametrize(("function", "shapes", "options"), CASES)
def test_a_plan_does_what_its_function_does(function, shapes, options):
    plan = abut.plan(function, [Spec(shape, "f4") for shape in shapes], **options)
    for seed in range(2):
        inputs = [np.asarray(random_array(shape[::-1], seed=seed)).T for shape in shapes]
        expected = function(inputs, **options)
        assert plan.output == Spec(expected.shape, expected.dtype)
        assert_same(plan(inputs), expected)
        assert_same(plan(inputs, out=np.empty_like(expected)), expected)
        assert_same(plan(list(map(torch.from_numpy, inputs))).numpy(), expected)

    whole, parts = plan.allocate()
    for part, array in zip(parts, inputs, strict=True):
        part[...] = array
    assert_same(whole, expected)
    assert_same(plan(parts, out=whole), expected)


def test_no_data_is_needed():
    plan = abut.plan(abut.concatenate, [Spec((2**30, 2**20), "i1"), Spec((2**30, 1), "f2")], 1)
    assert plan.output == Spec((2**30, 2**20 + 1), "f2")


def test_quantized_plans():
    quant = Quant(0.5, 9)
    plan = abut.plan(abut.stack, [Spec((n,), "u1", quant) for n in (1, 2)], pad="end")
    whole, parts = plan.allocate()
    for part in parts:
        part.values[...] = 1
    assert (whole.quant, whole.values.tolist()) == (quant, [[1, 9], [1, 1]])
    assert_same(plan(parts).values, whole.values)
    with pytest.raises(abut.DTypeError, match="input 1 has quant"):
        plan([parts[0], Quantized(parts[1].values, Quant(1))])
    with pytest.raises(abut.DTypeError, match="input 0 has quant None"):
        plan([part.values for part in parts])


@pytest.mark.parametrize(
    ("inputs", "out", "error", "message"),
    [
        ([np.ones((2, 3))], None, abut.ShapeError, "1 inputs; the plan expects 2"),
        ([np.ones((2, 3)), np.ones((3, 3))], None, abut.ShapeError, "input 1 has shape"),
        ([np.ones(6), np.ones(6)], None, abut.ShapeError, "input 0 has shape"),
        ([np.ones((2, 3)), np.ones((2, 3), "f4")], None, abut.DTypeError, "input 1 has type"),
        ([np.ones((2, 3))] * 2, np.ones((4, 3), "f4"), abut.DTypeError, "out has type"),
        ([np.ones((2, 3))] * 2, np.ones((3, 4)), abut.ShapeError, "out has shape"),
    ],
)
def test_other_arrays_are_refused(inputs, out, error, message):
    plan = abut.plan(abut.concatenate, [Spec((2, 3), float)] * 2)
    plan([np.ones((2, 3))] * 2)
    with pytest.raises(error, match=message):
        plan(inputs, out)


def test_a_declared_output_is_checked():
    specs = [Spec((2, 3), "f4")] * 2
    assert abut.plan(abut.stack, specs, out=Spec((2, 2, 3), "f8")).output.dtype == np.float64
    with pytest.raises(abut.ShapeError, match=r"out has shape \(4, 3\); expected \(2, 2, 3\)"):
        abut.plan(abut.stack, specs, out=Spec((4, 3), "f4"))
    with pytest.raises(abut.DTypeError, match="does not cast to int8"):
        abut.plan(abut.stack, specs, out=Spec((2, 2, 3), "i1"))


def test_a_plan_that_casts_cannot_allocate():
    with pytest.raises(abut.DTypeError, match="input 0"):
        abut.plan(abut.stack, [Spec((2,), "u1")], dtype="f4").allocate()


def test_only_joins_of_specs_are_planned():
    with pytest.raises(abut.ArgumentError, match="expected concatenate, stack or assemble"):
        abut.plan(np.stack, [Spec((2,), "u1")])
    with pytest.raises(abut.DTypeError, match="input 0 is a ndarray"):
        abut.plan(abut.stack, [np.ones(2)])


@pytest.mark.parametrize("dtypes", [("U1", "U3"), ("M8[s]", "M8[D]")])
def test_types_that_differ_only_in_length_or_unit(dtypes):
    arrays = [np.ones(2, dtype) for dtype in dtypes]
    plan = abut.plan(abut.concatenate, (abut.Spec(x.shape, x.dtype) for x in arrays))
    for _ in range(3):
        assert_same(plan(arrays), np.concatenate(arrays))


def test_inputs_that_only_add_up_to_the_plans_are_refused():
    plan = abut.plan(abut.concatenate, [abut.Spec((2,), "f4"), abut.Spec((4,), "f4")])
    assert plan([np.ones(2, "f4"), np.ones(4, "f4")]).shape == (6,)
    for lengths in ((4, 2), (2, 2, 2), (6,)):
        with pytest.raises(abut.ShapeError, match="the plan expects"):
            plan([np.ones(length, "f4") for length in lengths])
    with pytest.raises(abut.DTypeError, match="the plan expects"):
        plan([np.ones(2, "i4"), np.ones(4, "i4")])


def test_an_unknown_keyword_is_named():
    with pytest.raises(abut.ArgumentError, match="stack has no keyword 'padding'"):
        abut.plan(abut.stack, [abut.Spec((2,), "f4")], padding="end")


def test_a_spec_takes_a_tensors_shape_and_type():
    tensor = torch.ones(2, 3, dtype=torch.bfloat16)
    plan = abut.plan(abut.stack, [Spec(tensor.shape, tensor.dtype)] * 2)
    assert torch.equal(plan([tensor] * 2), torch.stack([tensor] * 2))

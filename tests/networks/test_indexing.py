"""Gathers and scatters whose indices come from data."""

import numpy as np
import pytest
from cases import floats, single
from oracle import check, check_nodes, copied, model_of, node, normal
from support import assert_same, guard_bytes, random_array

import abut


def indices(extent, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(-extent, extent, shape, dtype)


@pytest.mark.parametrize("dtype", ["bool", "int16", "float16", "float64", "complex128"])
@pytest.mark.parametrize("axis", [0, 2])
def test_gathers_of_every_width(axis, dtype, device):
    x, chosen = random_array((5, 3, 21), dtype), indices(5, 2, 19, dtype=np.int32)
    model, inputs = single("Gather", {"a": x, "b": chosen}, axis=axis)
    assert_same(abut.load(model, device=device).run(inputs)["y"], x.take(chosen, axis))


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
def test_updates_that_meet_are_all_counted(dtype, reduction, device):
    x, updates = ((normal(*shape) * 2).astype(dtype) for shape in ((3, 21), (11, 21)))
    rows = {"a": x, "b": indices(3, 11, 1), "c": updates}
    check(*single("ScatterND", rows, reduction=reduction), device)


def test_of_updates_that_meet_the_last_stays():
    check(*single("ScatterElements", {"a": (3, 4), "b": indices(3, 50, 4), "c": (50, 4)}))


BAD = {
    "Gather": lambda index: {"a": (2, 3), "b": np.array([0, 1, index] * 9)},
    "GatherElements": lambda index: {"a": (2, 20), "b": np.array([[1] * 19 + [index]])},
    "GatherND": lambda index: {"a": (4, 2), "b": np.array([[3, 1], [0, index]])},
    "ScatterElements": lambda index: {"a": (2, 3), "b": np.array([[0, index]]), "c": (1, 2)},
    "ScatterND": lambda index: {"a": (2, 30), "b": np.array([[index]]), "c": (1, 30)},
    "RoiAlign": lambda index: {
        "a": (2, 3, 4, 4),
        "b": floats([0, 0, 2, 2]),
        "c": np.array([index]),
    },
}


@pytest.mark.parametrize("op", BAD)
def test_a_bad_index_is_named_and_nothing_is_written(op, device):
    proto, good = single(op, BAD[op](1))
    model = abut.load(proto, device=device)
    want = model.run(good)["y"]
    for index in (2, -3, 2**32, -(2**63)):
        with guard_bytes(want.shape, want.dtype) as out:
            before = out.copy()
            with pytest.raises(
                abut.ShapeError, match=f"'y' .*is {index}; expected one from -2 to 1"
            ):
                model.run(single(op, BAD[op](index))[1], out)
            assert_same(out, before)
    assert_same(model.run(good)["y"], want)


def test_the_first_bad_index_is_the_one_that_is_named(device):
    nodes = [node("Gather", "table rows", "first"), node("Gather", "x first", "second")]
    inputs = {"table": np.array([9, 0]), "rows": np.array([1]), "x": normal(3)}
    model = abut.load(model_of(nodes, inputs, "second"), device=device)
    with pytest.raises(abut.ShapeError, match=r"'first' .*index is 5"):
        model.run(inputs | {"rows": np.array([5])})


def test_an_index_into_nothing():
    model, inputs = single("Gather", {"a": (0, 3), "b": np.array([0])})
    with pytest.raises(abut.ShapeError, match="empty axis"):
        abut.load(model).run(inputs)
    check(*single("Gather", {"a": (0, 3), "b": np.zeros(0, np.int64)}))


def test_gathers_and_scatters_are_placed_in_joins(device):
    nodes = [
        node("Gather", "x rows", "a"),
        node("Unsqueeze", "rows one", "tuples"),
        node("ScatterND", "x tuples a", "b"),
        node("CumSum", "x one", "c"),
        node("Concat", "a b c", "y", axis=1),
    ]
    inputs = {"x": normal(4, 9), "rows": np.array([2, 0, -1, 1])}
    assert copied(check_nodes(nodes, inputs, "y", {"one": [1]}, device)) == {"y": 0}


def test_a_transformers_embedding_and_mask_are_one_program(device):
    nodes = [
        node("Gather", "words tokens", "embedded"),
        node("Equal", "tokens zero", "is_padding"),
        node("Not", "is_padding", "is_real"),
        node("Cast", "is_real", "counted", to=7),
        node("CumSum", "counted one", "places"),
        node("OneHot", "places ten values", "marks"),
        node("MatMul", "marks table", "placed"),
        node("Sin", "placed", "waves"),
        node("Add", "embedded waves", "x"),
        node("Einsum", "x x", "scores", equation="bid,bjd->bij"),
        node("Trilu", "scores one", "y", upper=0),
    ]
    constants = {"words": normal(30, 24), "table": normal(10, 24), "values": floats(0, 1)}
    constants |= {"zero": np.int64(0), "one": np.int64(1), "ten": np.int64(10)}
    tokens = np.array([[5, 29, 3, 0, 0], [1, 2, 3, 4, 5]])
    report = check_nodes(nodes, {"tokens": tokens}, "y", constants, device)
    assert not report.numpy_nodes and len(report.transfers) <= 2

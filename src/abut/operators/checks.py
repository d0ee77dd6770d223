"""What rules ask of their inputs, with the error for one that falls short."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from abut.ir.derived import entries
from abut.ir.errors import Error, ModelError, ShapeError
from abut.ir.joining import normalize_axis
from abut.ir.sizes import all_always, always, is_open
from abut.ir.spec import Array, Shape
from abut.ir.view import View


def integers(view: View) -> list[int]:
    return [x if is_open([x]) else int(x) for x in entries(view).flat]


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    found = [normalize_axis(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ShapeError(f"the axes {list(axes)} name one axis twice")
    return found


def expect_shape(what: str, view: View, shape: Shape) -> None:
    if view.shape != shape:
        raise ShapeError(f"{what} has shape {view.shape}; expected {shape}")


def expect_rank(what: str, view: View, *ranks: int) -> None:
    if len(view.shape) not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ShapeError(f"{what} has shape {view.shape}; expected rank {expected}")


def expect_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ModelError(f"{what} is {value!r}; expected one of {list(choices)}")


def single(what: str, view: View) -> View:
    """A tensor of one element, as a scalar."""
    if view.size != 1:
        raise ShapeError(f"{what} has shape {view.shape}; expected one element")
    return view.restride((), ())


def number(what: str, view: View) -> float:
    """The one element of a known input."""
    found: float = entries(single(what, view)).item()
    return found


def along(what: str, vector: View, axis: int, shape: Shape) -> View:
    """A value for each position on `axis`, made to broadcast against `shape`."""
    axis = normalize_axis(axis, len(shape))
    expect_shape(what, vector, (shape[axis],))
    return vector.with_unit_axes(range(1, len(shape) - axis))


def bad_index(index: int, extent: int) -> ShapeError:
    expected = f"one from {-extent} to {extent - 1}" if extent else "none, along an empty axis"
    return ShapeError(f"an index is {index}; expected {expected}")


def check_indices(indices: Array, extent: int, error: Callable[..., Error] = bad_index) -> None:
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not -extent <= index < extent:
            raise error(index, extent)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if always(extent, 1) or (not always(result[axis], 1) and extent == result[axis]):
                continue
            if result[axis] == 1:
                result[axis] = extent
            elif extent != 1:
                raise ShapeError(
                    f"the shapes {', '.join(map(str, shapes))} do not broadcast together"
                )
    return tuple(result)


def fit(views: Sequence[View], shape: Shape) -> bool:
    """Whether the views broadcast to `shape` without enlarging it."""
    return all_always(broadcast_shapes([shape, *(view.shape for view in views)]), shape)

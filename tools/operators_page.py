"""Prints docs/operators.md from the tables of operators.

python tools/operators_page.py > docs/operators.md
"""

import textwrap

import onnx

from abut.frontends.onnx import importer  # noqa: F401 (it fills the table of rewrites)
from abut.frontends.onnx.rewriting import REWRITES
from abut.frontends.onnx.vetted import VETTED
from abut.operators import OPERATORS
from abut.operators.registry import Kind

PAGE = """\
# Operators

<!-- Written by tools/operators_page.py. Change that, not this. -->

abut runs the operators on this page, a model's own functions, and standard operators that ONNX
defines by a function, such as CenterCropPad. Any other is an `UnsupportedError` that names it.

Every opset loads, from 1 on. Only the first opset's Tile, and its Split with sizes as an input, are
refused.

## Types

Kernels compute with booleans, integers and floats of every width. For float16 and bfloat16, see
[16-bit precision](precision.md). Complex and narrow types can be moved and gathered. Strings can
also be compared, on the host.

Integer division rounds towards zero, and a divisor of 0 gives 0. Integers wrap when they overflow.

## Data movement

Most of these are views and cost nothing. Indices may come from data; a kernel checks each one,
and a bad one is a `ShapeError`.

{movement}

## Elementwise

These broadcast. Neighbours fuse into one pass, or into the kernel beside them.

{elementwise}

## Other kernels

{kernels}

[If, Loop and Scan](models.md#control-flow) run their bodies through abut.

## In NumPy

These run on the host, and are mostly slower than in ONNX Runtime. Where it can, abut removes a
sequence at load, so that its ConcatFromSequence is a join like any other.

{numpy}

## Rewritten

These become other operators at load. An option that a rewrite lacks is an `UnsupportedError`.

| Domain | Operators |
|---|---|
{rewritten}

[Quantized models](quantization.md) says which of them are computed in integers.

## Through `onnx.reference`

These can be very slow, and an `abut.FallbackWarning` names them at load. Cases that the reference
gets wrong are refused, at load or when the data shows them.

| Operator | Served |
|---|---|
{referred}
"""


def listing(is_listed, more=()):
    """Of the operators that a file can name."""
    names = [
        f"{op} ({operator.limits})" if operator.limits else op
        for op, operator in OPERATORS.items()
        if is_listed(operator)
        and (onnx.defs.has(op) or op == "ZipMap")
        and op not in ("If", "Loop")
    ]
    return textwrap.fill(", ".join(sorted([*names, *more])) + ".", 100)


def page():
    domains = sorted({domain for domain, _ in REWRITES})
    rewritten = {one: sorted(op for domain, op in REWRITES if domain == one) for one in domains}
    plain = ", ".join(op for (_, op), entry in VETTED.items() if not entry.limits)
    limited = [f"| {op} | {entry.limits} |" for (_, op), entry in VETTED.items() if entry.limits]
    return PAGE.format(
        movement=listing(lambda x: x.kind is Kind.RULE and x.moves, ["Identity"]),
        elementwise=listing(lambda x: x.kind is Kind.FORMULA, ["CastLike"]),
        kernels=listing(lambda x: x.kind is Kind.RULE and not x.moves, ["Scatter", "Upsample"]),
        numpy=listing(lambda x: x.kind is Kind.HOST),
        rewritten="\n".join(
            f"| {domain or 'ai.onnx'} | {', '.join(ops)} |" for domain, ops in rewritten.items()
        ),
        referred="\n".join([f"| {plain} | in their usual forms |", *limited]),
    )


if __name__ == "__main__":
    print(page(), end="")

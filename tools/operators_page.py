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

A node is folded at load if its inputs are constants, or for each input shape if they follow from
shapes. Any other runs as this page says. A model's own functions are written out, and so are
standard operators that ONNX defines by a function, such as CenterCropPad and SequenceMap. Every
other operator is an `UnsupportedError` that names it.

Every opset loads, from 1 on. Only the first opset's Tile, and its Split with sizes as an input, are
refused.

## Types

Kernels compute with booleans, integers and floats of every width. float16 and bfloat16 are moved as
they are but computed in float32, which `explain` says. Complex and narrow types can be moved and
gathered. Strings can also be compared, on the host.

Integer division rounds towards zero, and a divisor of 0 gives 0. Integers wrap when they overflow.
A node [runs on the CPU](devices.md#choosing-a-device) if a GPU lacks its type.

## Data movement

Most of these are views and cost nothing. Indices may come from data; a kernel checks each one,
and a bad one is a `ShapeError`.

{movement}

## Elementwise

With broadcasting. Neighbours fuse into one pass, or into the kernel beside them.

{elementwise}

## Other kernels

{kernels}

[If, Loop and Scan](models.md#control-flow) run their bodies through abut. LSTM, GRU and RNN are
compiled loops.

## In NumPy

Between compiled stretches, on the host. Their results may have shapes that depend on data. A
sequence that SequenceConstruct or SplitToSequence makes is taken apart at load where that can be,
so that its ConcatFromSequence is a join like any other.

{numpy}

## Rewritten

These become other operators at load. An option that a rewrite lacks is an `UnsupportedError`.

| Domain | Operators |
|---|---|
{rewritten}

[Quantized models](quantization.md) says which of them are computed in integers.

## Through `onnx.reference`

These are slow, and a [warning](models.md#fallbacks) names them. The reference is wrong in some of
their corners, which are refused, at load or when the data shows them.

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

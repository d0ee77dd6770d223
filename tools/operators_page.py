"""Prints docs/operators.md from the tables of operators.

python tools/operators_page.py > docs/operators.md
"""

import textwrap
from collections import defaultdict

from abut.frontends.onnx.importer import OLDEST_OPSET
from abut.operators import FORMULAS, RULES, host

PAGE = """\
# Operators

<!-- Written by tools/operators_page.py. Change that, not this. -->

abut reads opset {oldest} and later. A node runs by the first of these that serves it:

1. It is folded at load if its inputs are constants, or for each input shape if they follow from
   shapes. Identity, Dropout outside training and CastLike are rewritten away.
2. A kernel or a view, from the three lists below.
3. Vectorised NumPy, between compiled stretches.
4. `onnx.reference`, as a [fallback](models.md#fallbacks).

## Data movement

For every numeric type. Most are views and cost nothing.

{movement}

## Elementwise

On float32, with broadcasting. Neighbours fuse into one pass, or into the kernel beside them.

{elementwise}

## Kernels

On float32.

{kernels}

## In NumPy

For booleans, integers and floats of any width, wherever no kernel serves. Their results may have
shapes that depend on data. Scatters do not take the `mean` reduction, nor quantisation blocks.

{numpy}

## Precision

float16 and bfloat16 tensors are moved as they are but computed in float32. So is the work between
a DequantizeLinear and a QuantizeLinear. `explain` says when either happens. QLinearConv and
ConvInteger add up exactly, in NumPy. Products of quantised matrices fall back, as do float64
convolutions and means over windows.
"""


def listing(names):
    return textwrap.fill(", ".join(sorted(names)) + ".", 100)


def table(any_type):
    by_limits = defaultdict(list)
    for op, rule in sorted(RULES.items()):
        if rule.any_type == any_type:
            by_limits[rule.limits].append(op)
    plain = listing(by_limits.pop(""))
    rows = [f"| {', '.join(ops)} | {limits} |" for limits, ops in by_limits.items()]
    return "\n".join([plain, "", "| With limits | |", "|---|---|", *rows])


def page():
    return PAGE.format(
        oldest=OLDEST_OPSET,
        movement=table(any_type=True),
        elementwise=listing(FORMULAS),
        kernels=table(any_type=False),
        numpy=listing(host.FUNCTIONS),
    )


if __name__ == "__main__":
    print(page(), end="")

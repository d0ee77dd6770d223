"""What abut knows of each ONNX operator. Importing the modules fills the tables."""

from abut.operators import (  # noqa: F401
    attention,
    convolution,
    einsum,
    elementwise,
    extremes,
    joining,
    matrix,
    normalisation,
    pooling,
    quantisation,
    resize,
    sampling,
    views,
)
from abut.operators.registry import FORMULAS, RULES

__all__ = ["FORMULAS", "RULES"]

"""What abut knows of each ONNX operator. Importing the modules fills the tables."""

from abut.graph.operators import (  # noqa: F401
    convolution,
    elementwise,
    joining,
    matrix,
    normalisation,
    pooling,
    quantisation,
    resize,
    views,
)
from abut.graph.operators.registry import FORMULAS, RULES

__all__ = ["FORMULAS", "RULES"]

"""What abut knows of each operator. Importing the modules fills the table."""

from abut.operators import (  # noqa: F401
    attending,
    attention,
    control,
    convolution,
    counting,
    einsum,
    elementwise,
    extremes,
    in_numpy,
    indexing,
    joining,
    matrix,
    normalisation,
    pooling,
    quantization,
    ranking,
    recurrent,
    regions,
    resize,
    sampling,
    sequences,
    spectra,
    suppression,
    unfolding,
    views,
)
from abut.operators.registry import OPERATORS

__all__ = ["OPERATORS"]

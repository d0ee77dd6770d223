"""Element types, from the names that a session's inputs and outputs have for them."""

from __future__ import annotations

from typing import Any

import onnx

from abut.ir.dtypes import torch_dtype


class TypeHelper:
    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        name = ort_type.removeprefix("tensor(").removesuffix(")")
        return int(onnx.TensorProto.DataType.Value(name.upper()))

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return onnx.helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return torch_dtype(
            onnx.helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type))
        )

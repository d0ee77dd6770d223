"""Mends or declines what would not give eager PyTorch's result once it is ONNX."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from abut.ir.errors import Error

_aten = torch.ops.aten


class Declined(Error):
    """Why a graph is left to PyTorch."""


def vet(program: Any) -> None:
    signature = program.graph_signature
    if signature.user_inputs_to_mutate or signature.buffers_to_mutate:
        raise Declined("it changes an input or a buffer in place")
    # With this hook, the program's signature follows an output that is replaced.
    with program.graph_module._set_replace_hook(signature.get_replace_hook()):
        _vet_nodes(program)
    program.graph_module.recompile()


def _vet_nodes(program: Any) -> None:
    for node in list(program.graph.nodes):
        if not hasattr(node.target, "_schema"):
            continue
        given = _arguments(node)
        is_seeded = torch.Tag.nondeterministic_seeded in node.target.tags
        if is_seeded and given.get("train") is not False and given.get("dropout_p") != 0:
            raise Declined("it draws random numbers")
        if given.get("divisor_override") is not None:
            raise Declined("PyTorch's exporter ignores divisor_override")
        is_antialiased = node.target.__name__.partition(".")[0].endswith("_aa")
        if is_antialiased and (given.get("scale_factors") or given["align_corners"]):
            raise Declined("PyTorch's exporter misreads scales and corners when antialiasing")
        if node.target is _aten.scaled_dot_product_attention.default and given["attn_mask"]:
            _zero_masked_rows(node, given["attn_mask"])
        if node.target is _aten.embedding.default:
            _refuse_negative_indices(node, given["indices"])


def _arguments(node: Any) -> dict[str, Any]:
    given = {x.name: x.default_value for x in node.target._schema.arguments}
    return given | dict(zip(given, node.args, strict=False)) | dict(node.kwargs)


def _zero_masked_rows(node: Any, mask: Any) -> None:
    """PyTorch gives zeros for a query that sees no key. The exporter gives a mean, or NaN."""
    users, add = list(node.users), partial(_insert, node.next)
    if mask.meta["val"].dtype is not torch.bool:
        mask = add(_aten.ne.Scalar, mask, -math.inf)
    is_masked = add(_aten.logical_not.default, add(_aten.any.dim, mask, -1, True))
    cleared = add(_aten.masked_fill.Scalar, node, is_masked, 0.0)
    cleared = add(_aten.copy.default, node, cleared)  # with its strides, which later views need
    for user in users:
        user.replace_input_with(node, cleared)


def _refuse_negative_indices(node: Any, indices: Any) -> None:
    """Makes each negative index too large, so that it is an error as it is in PyTorch.

    ONNX would count it from the end.
    """
    add, beyond = partial(_insert, node), torch.iinfo(torch.int32).max
    moved = add(_aten.masked_fill.Scalar, indices, add(_aten.lt.Scalar, indices, 0), beyond)
    node.replace_input_with(indices, moved)


def _insert(following: Any, target: Any, *arguments: Any) -> Any:
    with following.graph.inserting_before(following):
        made = following.graph.call_function(target, arguments)
    fakes = (x.meta["val"] if isinstance(x, torch.fx.Node) else x for x in arguments)
    made.meta["val"] = target(*fakes)
    return made

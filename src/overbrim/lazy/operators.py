"""What recording needs to know about an operator, read from its schema where that tells."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from overbrim.platform.torch_private import dispatch
from overbrim.platform.torch_private.dispatch import OpOverload

# In-place operators that never read what they replace.
_OVERWRITE = {"fill_", "zero_", "copy_", "uniform_", "normal_", "random_", "bernoulli_"}
_OVERWRITE |= {"exponential_", "geometric_", "cauchy_", "log_normal_"}
# These take only the shape and dtype of `self`.
_READ_ONLY_SHAPE = {"empty_like", "zeros_like", "ones_like", "full_like"}
_READ_ONLY_SHAPE |= {"rand_like", "randn_like", "randint_like"}
_READ_ONLY_SHAPE |= {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"}
# With the pointwise operators, these are the edits and copies of a model.
_COPY = {"_to_copy", "clone", "cat", "stack", "repeat", "constant_pad_nd"}


@dataclass(frozen=True)
class Operator:
    op: OpOverload
    name: str
    positional: tuple[str, ...]
    names: frozenset[str]
    written: frozenset[str]
    overwritten: frozenset[str]
    returned: tuple[str | None, ...]  # For each result, the written argument that it is.
    is_view: bool
    reshapes_in_place: bool
    reads_only_shape: bool
    only_allocates: bool
    is_copy_or_pointwise: bool
    is_random: bool
    needs_measuring: bool
    is_foreign: bool  # Not aten's, so its schema may hide writes, as those of collectives do.
    returns_plain_tensors: bool
    composite: Callable[..., Any] | None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.positional, args, strict=False)) | kwargs


@functools.cache
def describe(op: OpOverload) -> Operator:
    schema = dispatch.schema_of(op)
    name = schema.name.partition("::")[2]
    names = frozenset(each.name for each in schema.arguments)
    writes = {
        each.name: set(each.alias_info.before_set)
        for each in schema.arguments
        if each.alias_info and each.alias_info.is_write
    }
    overwritten = {each.name for each in schema.arguments if each.is_out}
    aliases = [each.alias_info for each in schema.returns]
    return Operator(
        op=op,
        name=name,
        positional=tuple(each.name for each in schema.arguments if not each.kwarg_only),
        names=names,
        written=frozenset(writes) | (names & dispatch.hidden_writes(name)),
        overwritten=frozenset(overwritten | ({"self"} if name in _OVERWRITE else set())),
        returned=tuple(
            next((key for key in writes if alias and writes[key] & set(alias.before_set)), None)
            for alias in aliases
        ),
        is_view=name in dispatch.HIDDEN_VIEW_OPS or any(a and not a.is_write for a in aliases),
        reshapes_in_place=torch.Tag.inplace_view in op.tags,
        reads_only_shape=name in _READ_ONLY_SHAPE and "device" in names,
        only_allocates=name.removeprefix("new_").startswith("empty"),
        is_copy_or_pointwise=name in _COPY or torch.Tag.pointwise in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        needs_measuring=name in dispatch.DEVICE_STRIDED_OPS and not writes,
        is_foreign=op.namespace != "aten",
        returns_plain_tensors="quantize" not in name
        and all("Tensor" in str(each.type) for each in schema.returns),
        composite=dispatch.composite_kernel(op) if op.namespace == "aten" else None,
    )

"""Decide how each parameter will be stored, and refuse what cannot train. Nothing is changed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim import lazy
from overbrim.chunks.storage_format import StorageFormat
from overbrim.config import Config
from overbrim.distributed.launch import count_ranks
from overbrim.engine.optimizer.prepared import PreparedOptimizer
from overbrim.engine.preparation.precision import frozen_in_fp32, spectrally_normed, working_dtypes
from overbrim.engine.preparation.prequantized import find_prequantized
from overbrim.engine.preparation.quantizing import (
    choose_codecs,
    quantizable_ids,
    refuse_quantized_modules,
)
from overbrim.engine.weights import registry
from overbrim.engine.weights.managed import ManagedParam
from overbrim.engine.weights.overlap import describe_overlap, overlapping_pairs
from overbrim.errors import InvalidInput, Unsupported
from overbrim.lazy.storage import lazy_storage_of
from overbrim.optim.paging.attributes import Snapshot
from overbrim.optim.support import (
    UpdatePath,
    check_one_kind,
    check_optimizer,
    has_fused_kernel,
    params_of,
    update_path,
)
from overbrim.platform.torch_private import internals


@dataclass(frozen=True, eq=False)
class ParamInfo:
    """A parameter, and how ``prepare`` will store it."""

    name: str
    param: nn.Parameter
    format: StorageFormat
    optimizer: int | None  # the index of the optimizer that trains it
    local: bool  # it stays outside the chunks
    given_dtype: torch.dtype  # the dtype that the user goes on seeing
    inexact: bool = False  # it is frozen, and the model's precision would round it
    stays_wide: bool = False  # it works in a wider dtype than it would if trained in a chunk
    tied: bool = False  # it shares memory with another parameter

    @property
    def dtype(self) -> torch.dtype:
        return self.format.compute_dtype

    @property
    def trainable(self) -> bool:
        return self.format.trainable

    def in_given_dtype(self) -> ParamInfo:
        """Return this info for a frozen parameter that works in the dtype that it came in."""
        format = StorageFormat.dense(self.given_dtype, trainable=False)
        if self.format.codec is not None:
            format = StorageFormat.quantized(self.given_dtype, self.format.codec)
        return replace(self, format=format, inexact=False, stays_wide=False)

    def in_working_dtype(self, precision: torch.dtype) -> ParamInfo:
        """Return this info as if the user had cast the model to its working dtypes.

        The master stays exact. A rank-local parameter that was kept wide goes to ``precision``.
        """
        if not (self.local and self.stays_wide):
            return replace(self, given_dtype=self.dtype)
        format = StorageFormat.dense(precision, trainable=self.trainable)
        return replace(self, format=format, given_dtype=precision, stays_wide=False)


@dataclass(frozen=True, eq=False)
class Setup:
    """A model, its optimizers and its settings, which ``inspect_model`` has checked."""

    model: nn.Module
    optimizers: Sequence[Optimizer]
    config: Config
    precision: torch.dtype
    infos: Sequence[ParamInfo]  # one for each parameter

    def without_locals(self) -> Setup:
        """Return this setup with only the parameters that go into chunks."""
        return replace(self, infos=[info for info in self.infos if not info.local])

    def with_gradient_choices(self) -> list[Setup]:
        """Return the setups to try in turn: in fp16, first one that stores gradients in fp32.

        An fp16 sum over micro-batches or ranks can overflow where autocast's fp32 sum does not.
        A model that came in fp16 has fp16 sums in plain PyTorch too.
        """
        under_autocast = any(
            m.trainable and m.dtype == torch.float16 != m.given_dtype for m in self.infos
        )
        if not under_autocast or self.config.gradients != "auto":
            return [self]
        infos = [
            replace(info, format=StorageFormat.dense(info.dtype, trainable=True, gradients="fp32"))
            if info.trainable
            else info
            for info in self.infos
        ]
        return [replace(self, config=replace(self.config, gradients="fp32"), infos=infos), self]


def check_config(config: object) -> None:
    """Raise unless ``config`` is a ``Config`` that has a ``disk_dir`` if it needs one."""
    if not isinstance(config, Config):
        raise InvalidInput(f"config must be an overbrim.Config, not a {type(config).__name__}.")
    needs = {"state='disk'": config.state == "disk", "disk_space": config.disk_space is not None}
    for option in (option for option, asked in needs.items() if asked and config.disk_dir is None):
        raise InvalidInput(f"{option} needs disk_dir. Set it to a folder on a fast local disk.")


def inspect_model(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    config: Config,
    precision: torch.dtype,
    inexact: Container[str],
) -> Setup:
    """Check the model and optimizers, and make a ``ParamInfo`` for each parameter.

    ``inexact`` is the result of ``find_inexact`` on rank 0, whose weights all ranks take.
    """
    refuse_quantized_modules(model)
    named = dict(model.named_parameters())
    for name, param in named.items():
        _check_parameter(name, param)
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise Unsupported(
                f"{name or 'The model'} is a TorchScript module, which takes no hooks. Use the "
                "Python module, with torch.compile if you like."
            )
    ignored = _ignored(model, config)
    owners = _owners(optimizers, {id(p): name for name, p in named.items()}, ignored)
    for optimizer in (each for each in optimizers if update_path(each) is UpdatePath.GENERIC):
        _check_generic(optimizer, named, ignored, config)
    usual = working_dtypes(model, precision)
    rounded = quantizable_ids(model) if config.quantize else set()
    rounded |= {id(param) for param in named.values() if find_prequantized(param) is not None}
    dtypes = usual | {
        id(p): p.dtype for p in frozen_in_fp32(model, inexact) if id(p) not in rounded
    }
    empty = (param for param in named.values() if not param.numel())
    dtypes |= {id(p): p.dtype for p in (*ignored.values(), *empty, *spectrally_normed(model))}
    inside = {id(param) for param in named.values()}
    outside = [param for key, param in ignored.items() if key not in inside]
    named |= {f"Config.ignore[{number}]": param for number, param in enumerate(outside)}
    infos = [
        ParamInfo(
            name,
            param,
            StorageFormat.dense(
                dtypes[id(param)],
                trainable=param.requires_grad and bool(optimizers),
                gradients=config.gradients,
            ),
            optimizer=owners.get(id(param)) if param.requires_grad else None,
            local=id(param) in ignored or param.numel() == 0,
            given_dtype=param.dtype,
            inexact=name in inexact,
            stays_wide=dtypes[id(param)].itemsize > usual.get(id(param), param.dtype).itemsize,
        )
        for name, param in named.items()
    ]
    if optimizers and all(info.optimizer is None for info in infos):
        raise InvalidInput(
            "Every parameter in the optimizer is frozen, so nothing would train. Unfreeze some, "
            "or call prepare(model) without an optimizer."
        )
    if config.moments == "int8" and optimizers:
        _check_int8(infos, optimizers, precision)
    for info in infos:
        if info.trainable and (found := find_prequantized(info.param)) is not None:
            raise Unsupported(
                f"{info.name} is {found.codec.kind} in its checkpoint or by its "
                "quantization_config, so it cannot be trained. Freeze it and train adapters "
                "(--lora), or load a dense copy with "
                "from_pretrained(..., quantization_config={'dequantize': True})."
            )
    infos = with_codecs(model, infos, config.quantize)
    if config.quantize and not any(info.format.codec for info in infos):
        raise InvalidInput(
            f"quantize={config.quantize!r} applies to frozen matrices in a model's repeated "
            "blocks, and this one has none. Freeze them and train adapters (--lora), or leave "
            "quantize unset."
        )
    return Setup(model, optimizers, config, precision, _with_ties(infos, optimizers))


def with_codecs(model: nn.Module, infos: Sequence[ParamInfo], kind: str | None) -> list[ParamInfo]:
    """Return ``infos`` with quantized formats for what ``kind`` or the checkpoint quantizes.

    Only frozen parameters in chunks qualify, and for ``kind`` only those in the most common dtype.
    """
    numels = Counter[torch.dtype]()
    for info in (m for m in infos if m.dtype in (torch.float32, torch.bfloat16, torch.float16)):
        numels[info.dtype] += info.param.numel()
    usual = dict(numels.most_common(1))  # Any other dtype was chosen for its module.
    stored = (m for m in infos if not (m.trainable or m.local))
    frozen = {m.name: m.param for m in stored if m.dtype in usual or find_prequantized(m.param)}
    codecs = choose_codecs(model, frozen, kind)
    return [
        replace(m, format=StorageFormat.quantized(m.dtype, codecs[id(m.param)]))
        if id(m.param) in codecs
        else m
        for m in infos
    ]


def _check_generic(
    optimizer: Optimizer, named: dict[str, nn.Parameter], ignored: Container[int], config: Config
) -> None:
    """Raise if a generic optimizer mixes sharded and ignored parameters, or keeps a view of one."""
    if (count_ranks() if config.mesh is None else config.mesh.size()) > 1:
        check_one_kind(optimizer, ignored, local=None)
    names = {memory_of(param): name for name, param in named.items() if param.numel()}
    for tensor, _ in Snapshot(optimizer, {id(p): name for name, p in named.items()}).tensors:
        if (memory := memory_of(tensor)) is not None and memory in names:
            raise Unsupported(
                f"{type(optimizer).__name__} keeps a view of {names[memory]}, such as its .data, "
                "which would not follow the parameter into its chunk. Keep the parameter itself, "
                "or a clone."
            )


def memory_of(tensor: Tensor) -> int | None:
    """Return an id of a tensor's storage, lazy or real, or None if it has none."""
    return id(lazy_storage_of(tensor)) if lazy.is_lazy(tensor) else internals.storage_id_of(tensor)


def _check_int8(
    infos: Sequence[ParamInfo], optimizers: Sequence[Optimizer], precision: torch.dtype
) -> None:
    """Raise unless ``moments="int8"`` applies to every stock Adam, and to some parameter.

    Other optimizers may stand beside the Adams.
    """
    known = [each for each in optimizers if update_path(each) is not UpdatePath.GENERIC]
    adams = [optimizer for optimizer in known if isinstance(optimizer, torch.optim.Adam)]
    stepped = [(optimizers[m.optimizer], m) for m in infos if m.optimizer is not None]
    if not adams:
        reason = f"the optimizer is {type(optimizers[0]).__name__}, with a step of its own"
    elif not all(has_fused_kernel(adam, precision) for adam in adams):
        reason = "precision is fp16" if precision == torch.float16 else "amsgrad is on"
    elif not any(has_fused_kernel(each, info.dtype) and not info.local for each, info in stepped):
        reason = "all of its parameters are ignored, or of another dtype"
    else:
        return
    raise Unsupported(
        f"moments='int8' is for Adam and AdamW in bf16 or fp32, without amsgrad, and {reason}. "
        "Change that, or leave moments at 'fp32'."
    )


def _check_parameter(name: str, param: nn.Parameter) -> None:
    """Raise unless a parameter is lazy, or is dense with values, and is not yet prepared."""
    if id(param) not in registry.by_param and isinstance(param, ManagedParam):
        raise InvalidInput(
            f"The values of {name} were lost in an earlier prepare that failed, or whose model "
            "was dropped. Build or load the model again."
        )
    if id(param) in registry.by_param:
        raise InvalidInput(
            f"{name} is already prepared. Call prepare once for a model, with all its optimizers "
            "in a list; models that share parameters go in one nn.ModuleList."
        )
    if lazy.is_lazy(param):
        return
    if nn.parameter.is_lazy(param):
        raise InvalidInput(f"{name} has no shape yet. Run one forward pass before prepare.")
    if param.is_meta:
        raise InvalidInput(
            f"{name} is on the meta device, so it has no values. Build the model under "
            "overbrim.lazy_init() instead."
        )
    if param.layout != torch.strided or param.is_quantized or not internals.storage_id_of(param):
        raise Unsupported(
            f"{name} is a {type(param).__name__} with layout {param.layout}. prepare takes dense, "
            "ordinary parameters, and does the sharding itself."
        )


def _ignored(model: nn.Module, config: Config) -> dict[int, nn.Parameter]:
    """Return the parameters that ``Config.ignore`` lists or names, by their ids."""
    by_name = dict(model.named_parameters(remove_duplicate=False))
    ignored = {}
    for item in config.ignore:
        param = by_name.get(item) if isinstance(item, str) else item
        if not isinstance(param, nn.Parameter):
            what = repr(item) if isinstance(item, str) else "a tensor"
            raise InvalidInput(
                f"Config.ignore lists {what}, which is not a parameter. Give parameters, or "
                "names from model.named_parameters()."
            )
        ignored[id(param)] = param
    return ignored


def _owners(
    optimizers: Sequence[Optimizer], names: dict[int, str], ignored: dict[int, nn.Parameter]
) -> dict[int, int]:
    """Check the optimizers, and return the index of each parameter's optimizer, by its id."""
    owners: dict[int, int] = {}
    for position, optimizer in enumerate(optimizers):
        if isinstance(optimizer, PreparedOptimizer):
            raise InvalidInput("This optimizer is already prepared. Make a new one.")
        check_optimizer(optimizer)
        for param in params_of(optimizer):
            if id(param) not in names and id(param) not in ignored:
                raise InvalidInput(
                    f"The optimizer holds a parameter of shape {list(param.shape)} that is not in "
                    "the model. Build it from this model's parameters, or list that one in "
                    "Config.ignore."
                )
            if id(param) in owners:
                raise Unsupported(
                    f"{names.get(id(param), 'An ignored parameter')} is listed twice in the "
                    "optimizers. Give each parameter to one optimizer, once."
                )
            owners[id(param)] = position
    return owners


def _with_ties(infos: Sequence[ParamInfo], optimizers: Sequence[Optimizer]) -> list[ParamInfo]:
    """Return ``infos`` with ``tied`` set where memory is shared. Raise if a tie cannot be kept."""
    tied = set[ParamInfo]()
    for pair in overlapping_pairs({info: info.param for info in infos}, memory_of):
        first, second = pair
        owner = first.optimizer if first.optimizer == second.optimizer else None
        if (
            first.given_dtype != second.given_dtype
            or any(info.local or info.format.codec for info in pair)
            or (owner is not None and update_path(optimizers[owner]) is UpdatePath.GENERIC)
        ):
            raise Unsupported(
                f"{describe_overlap(first.name, second.name)} Views of one another train only in "
                "one dtype, neither ignored nor quantized, with an optimizer from torch.optim."
            )
        tied.update(pair)
    return [replace(info, tied=info in tied) for info in infos]

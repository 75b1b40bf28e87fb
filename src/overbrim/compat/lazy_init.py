"""``LazyInitContext`` and its two tensor classes, on ``lazy_init``."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, ClassVar, Self
from unittest.mock import patch

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.compat.devices import DeviceLike, resolve
from overbrim.compat.distributed.d_tensor import Layout, distributed_layouts
from overbrim.compat.utils import print_rank_0
from overbrim.errors import InvalidInput, Unsupported
from overbrim.integrations.pretrained import from_pretrained
from overbrim.platform.torch_private import dispatch, internals


def _no_op(*args: Any) -> None:
    pass


class _MyTensor:
    """As ``tensor_cls``, it builds ordinary tensors."""

    _pre_op_fn: ClassVar[Callable[..., Any]] = _no_op


class _LazyTensorMeta(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return lazy.is_lazy(instance)


class LazyTensor(metaclass=_LazyTensorMeta):
    """Overbrim's lazy tensors count as its instances, and the callback stays off their class."""

    _pre_op_fn: ClassVar[Callable[..., Any]] = _no_op


class _BeforeEachOp(dispatch.TorchDispatchMode):
    """A recorded draw keeps its generator's state, so the callback is not needed at replay."""

    def __init__(self, tensor_cls: Any) -> None:
        super().__init__()
        self._tensor_cls = tensor_cls
        self._sampler: FrameType | None = None

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (callback := self._tensor_cls._pre_op_fn) is not _no_op:
            # A sampler counts as one op: reseeded inside, it would reject the same draw for ever.
            before, self._sampler = self._sampler, dispatch.running_rejection_sampler()
            if self._sampler is None or self._sampler is not before:
                with internals.plain_torch(dispatch_subclasses=True):
                    callback()
        return op(*args, **kwargs or {})


class LazyInitContext:
    """Modules built inside hold no values until ``materialize`` or ``distribute``.

    ``tensor_cls=_MyTensor`` builds them eagerly, and any third class raises ``InvalidInput``. New
    tensors default to ``default_device``. Transformers' ``from_pretrained`` is lazy inside too.

        with LazyInitContext() as context:
            model = Net()
        context.materialize(model)
    """

    def __init__(self, tensor_cls: type = LazyTensor, default_device: DeviceLike | None = None):
        if tensor_cls not in (LazyTensor, _MyTensor):
            raise InvalidInput(f"tensor_cls is LazyTensor or _MyTensor, not {tensor_cls!r}.")
        self.tensor_cls, self.default_device = tensor_cls, default_device
        self._open: list[ExitStack] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self.tensor_cls is LazyTensor:  # First, since it may import modules.
                stack.enter_context(_lazy_from_pretrained())
            if self.default_device is not None:
                stack.enter_context(resolve(self.default_device))
            # With cuDNN, a recurrent layer allocates its weights to flatten them.
            stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
            torch.backends.cudnn.enabled = False
            if self.tensor_cls is LazyTensor:
                stack.enter_context(lazy.lazy_init())
            stack.enter_context(_BeforeEachOp(self.tensor_cls))
            self._open.append(stack.pop_all())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._open.pop().__exit__(*exception)

    @staticmethod
    def materialize(module: nn.Module, verbose: bool = False) -> nn.Module:
        """Give every lazy tensor of ``module`` its values, in place, and return the module."""
        if verbose:
            _report(module)
        return lazy.materialize(module)

    @staticmethod
    def distribute(
        module: nn.Module, layout_dict: Mapping[str, Layout], verbose: bool = False
    ) -> nn.Module:
        """Leave this rank its slice of each listed tensor, and the whole of the others."""
        layouts = _by_tensor(module, layout_dict)
        if verbose:
            _report(module)
        for tensor, layout in layouts.items():
            local = layout.local_part(lazy.compute(tensor))
            if lazy.is_lazy(tensor):
                lazy.become(tensor, local)
            else:
                tensor.data = local
            distributed_layouts[tensor] = layout
        return lazy.materialize(module)


def _by_tensor(module: nn.Module, layout_dict: Mapping[str, Layout]) -> dict[Tensor, Layout]:
    tensors: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors.update(module.named_buffers(remove_duplicate=False))
    layouts: dict[Tensor, Layout] = {}
    for name, layout in layout_dict.items():
        if name not in tensors:
            raise InvalidInput(f"The model has no parameter or buffer {name!r} to lay out.")
        if tensors[name].shape != layout.entire_shape:
            raise InvalidInput(
                f"{name} has shape {list(tensors[name].shape)}, but its layout's entire_shape is "
                f"{list(layout.entire_shape)}."
            )
        if layouts.setdefault(tensors[name], layout).slices() != layout.slices():
            raise InvalidInput(f"{name} is tied to another tensor, so give both the same layout.")
    return layouts


def _report(module: nn.Module) -> None:
    tensors = [*module.parameters(), *module.buffers()]
    count = sum(map(lazy.is_lazy, tensors))
    print_rank_0(f"{count} of {len(tensors)} parameters and buffers were lazy.")


# What an Auto class passes on once it has done its part, and an option that does nothing now.
_SPENT = ("name_or_path", "adapter_kwargs", "code_revision", "low_cpu_mem_usage")


def _pretrained_options(args: tuple[Any, ...], given: dict[str, Any]) -> dict[str, Any]:
    if args:
        raise Unsupported("Give the model's own arguments by name.")
    if (given.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        raise Unsupported("It comes with an adapter. Load the base, and call booster.enable_lora.")
    options = {k: v for k, v in given.items() if not k.startswith("_") and k not in _SPENT}
    if (dtype := options.pop("torch_dtype", None)) is not None:
        options.setdefault("dtype", dtype)
    if options.get("config", ...) is None:
        del options["config"]
    return options


@contextmanager
def _lazy_from_pretrained() -> Iterator[None]:
    """Make Transformers' ``from_pretrained`` leave the weights in their files.

    The stock loader reads on its own threads, so it would put all weights on the default device.
    """
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import PreTrainedModel

    stock = vars(PreTrainedModel)["from_pretrained"]

    def load(cls: type, pretrained_model_name_or_path: Any, *args: Any, **given: Any) -> Any:
        source = pretrained_model_name_or_path
        if source is not None:  # Ours calls the stock loader with none.
            try:
                return from_pretrained(source, model_class=cls, **_pretrained_options(args, given))
            except (InvalidInput, Unsupported) as error:
                warnings.warn(f"{source} is loaded whole, and not lazily. {error}", stacklevel=2)
        return stock.__func__(cls, source, *args, **given)

    with patch.object(PreTrainedModel, "from_pretrained", classmethod(load)):
        yield

"""A tensor with no memory of its own: each operation on it loads its page first."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overbrim.errors import Unsupported
from overbrim.optim.paging.pager import Pager, PageRef
from overbrim.platform.torch_private import absence, compiler, dispatch, internals

# Smaller tensors, such as counters and sums, stay ordinary ones, whole on every rank.
LEAST_PAGED_NUMEL = 17
# As a key of ``deepcopy``'s memo, it asks for copies on the host.
COPY_TO_HOST: Any = object()
_READERS = {Tensor.tolist, Tensor.__repr__, Tensor.__reduce_ex__}
_ARRAYS = {Tensor.numpy, Tensor.__array__}
_POINTERS = {Tensor.data_ptr, Tensor.__cuda_array_interface__.__get__}  # type: ignore[attr-defined]
_POINTERS |= {Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__, Tensor.share_memory_}
_FUSED_STEPS = tuple(f"aten::_fused_{name}" for name in ("adam", "sgd", "adagrad"))


class PagedTensor(absence.Shell):
    """A view of a page. In the optimizer's own code, large results are paged too."""

    ref: PageRef

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Serve reads, copies, pointers and ``.data =``, which never reach the dispatcher."""
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return compiler.call_eagerly(func, args, kwargs)
        if func in _READERS:
            return func(plain_copy(args[0], torch.device("cpu")), *args[1:], **kwargs)
        if func is Tensor.__deepcopy__:
            return plain_copy(args[0], torch.device("cpu") if COPY_TO_HOST in args[1] else None)
        if func in _ARRAYS or func in _POINTERS:
            return _hand_out(func, args, kwargs)
        if func == internals.SET_DATA:
            return set_data(args[0].ref.pager, *args)
        if any(kind not in (cls, Tensor) for kind in types):
            return NotImplemented  # The other class calls again, with its own part done.
        with internals.no_subclasses():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Answer a view operator without loading, and run any other on the loaded pages."""
        kwargs = kwargs or {}
        if any(kind is not cls for kind in types):
            return NotImplemented
        if (composite := dispatch.composite_kernel(op)) is not None:
            return composite(*args, **kwargs)
        with internals.plain_torch():
            if op.is_view or op.overloadpacket.__name__ in dispatch.HIDDEN_VIEW_OPS:
                ref, views = args[0].ref, op(_layout(args[0]), *args[1:], **kwargs)
                return internals.tree_map_only(Tensor, lambda view: on_page(ref, view), views)
            if op.name().startswith(("aten::_foreach_", *_FUSED_STEPS)):
                return _one_by_one(op, args, kwargs)
            return _run(op, args, kwargs)


def on_page(ref: PageRef, like: Tensor) -> PagedTensor:
    """Return a view of a page, with the dtype, shape, strides and offset of ``like``."""
    tensor: Any = dispatch.wrapper_tensor(PagedTensor, like, ref.pager.where)
    tensor.ref = ref
    return tensor


def _viewed(flat: Tensor, like: Tensor) -> Tensor:
    """Return a view of ``flat`` with the dtype, geometry and sign bits of ``like``."""
    flat = flat.view(like.dtype)
    view = flat.as_strided(like.shape, like.stride(), flat.storage_offset() + like.storage_offset())
    dispatch.set_sign_bits(view, like.is_conj(), like.is_neg())
    return view


def _layout(tensor: PagedTensor) -> Tensor:
    """Return a meta tensor that views its page as ``tensor`` does, for computing views."""
    page = tensor.ref.page
    return _viewed(torch.empty(page.numel, dtype=page.dtype, device="meta"), tensor)


def _loaded(tensor: PagedTensor) -> Tensor:
    """Return the plain tensor that a paged one stands for. Its page must be cached."""
    assert tensor.ref.page.values is not None
    return _viewed(tensor.ref.page.values, tensor)


def plain_copy(tensor: Tensor, where: torch.device | None = None) -> Tensor:
    """Return a copy of the values in a plain tensor. Collective, if they are paged."""
    with internals.plain_torch():
        if not isinstance(tensor, PagedTensor):
            return tensor.to(where or tensor.device, copy=True)
        with tensor.ref.pager.using([tensor.ref.page]):
            return _loaded(tensor).to(where or tensor.device, copy=True)


def is_worth_paging(tensor: Tensor) -> bool:
    """Return whether a tensor is plain, dense, outside autograd, and large enough to page."""
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided
    if not ordinary or tensor.is_quantized or tensor.is_meta or tensor.requires_grad:
        return False
    return tensor.untyped_storage().nbytes() >= LEAST_PAGED_NUMEL * tensor.itemsize


def whole_storage(tensor: Tensor) -> Tensor:
    """Return a flat tensor over all of a tensor's storage."""
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def become(tensor: Tensor, ref: PageRef, like: Tensor) -> None:
    """Turn this very object into a view of a page, so that all its holders see the change."""
    dispatch.replace_impl(tensor, on_page(ref, like), PagedTensor)
    vars(tensor)["ref"] = ref


def set_data(pager: Pager, target: Tensor, source: Tensor) -> None:
    """Do ``target.data = source``, where at least one of the two is paged."""
    with internals.plain_torch():
        if isinstance(source, PagedTensor):
            become(target, source.ref, source)
        elif source.device == pager.where:
            source = source.detach().clone()
            become(target, pager.add(whole_storage(source)), source)
        else:
            dispatch.replace_impl(target, source.detach(), Tensor)
            del vars(target)["ref"]


def _hand_out(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a pointer or a numpy array into a page, for Triton kernels and numpy.

    In a step the page is loaded and marked dirty. Outside one, numpy gets a read-only copy, and a
    request for a pointer raises.
    """
    tensor = args[0]
    pager, page = tensor.ref.pager, tensor.ref.page
    with internals.plain_torch():
        if pager.in_session:
            with pager.using([page]):
                pager.edited(page, by_pointer=func not in _ARRAYS)
                result = func(_loaded(tensor), *args[1:], **kwargs)
                page.exports += [weakref.ref(result)] if func in _ARRAYS else []
                return result
        if func not in _ARRAYS:
            raise Unsupported(
                "Outside optimizer.step(), this optimizer's tensors live in the shards and have "
                "no address. Use a clone, or optimizer.state_dict()."
            )
        array = func(plain_copy(tensor), *args[1:], **kwargs)
        array.flags.writeable = False  # An edit of this copy would be lost.
        return array


def _one_by_one(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a foreach or fused operator on one list entry at a time, so few pages are loaded."""
    count = len(next(arg for arg in args if isinstance(arg, list | tuple)))

    def item(arg: Any, index: int) -> Any:
        scalars = isinstance(arg, Tensor) and op.name().startswith("aten::_foreach_addc")
        return arg[index : index + 1] if scalars or isinstance(arg, list | tuple) else arg

    if any(isinstance(arg, list | tuple) and len(arg) not in (0, count) for arg in args):
        raise RuntimeError(f"The lists that {op} was given differ in length.")
    results = [
        _run(op, tuple(item(arg, n) for arg in args), {k: item(v, n) for k, v in kwargs.items()})
        for n in range(count)
    ]
    return None if results[0] is None else [tensor for result in results for tensor in result]


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Load the operands' pages, run ``op`` on the plain tensors, and mark written pages dirty.

    Inside the optimizer's own code, large new results become pages too.
    """
    tensors = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    paged = {id(x): x for x in tensors if isinstance(x, PagedTensor)}
    if not paged:
        return op(*args, **kwargs)
    pager = next(iter(paged.values())).ref.pager
    if any(x.ref.pager is not pager for x in paged.values()):
        return _run(op, *_with_own_pages(pager, op, args, kwargs))
    if op.overloadpacket is torch.ops.aten.set_:
        raise Unsupported("An optimizer's tensors cannot use set_. Assign to .data, or use copy_.")
    written = internals.tree_leaves(internals.written_arguments(op, args, kwargs))
    if op.namespace == "c10d":  # Collectives declare no writes.
        written = tensors
    elif op is not torch.ops.aten.copy_.default:
        # Move a written CPU scalar to the device. It was made like a parameter before ``prepare``,
        # and then mistaken for a counter.
        for x in (x for x in written if type(x) is Tensor and x.is_cpu and not x.dim()):
            dispatch.set_data(x, x.to(pager.where))
    pages = [x.ref.page for x in paged.values()]
    with pager.using(pages, result_bytes=0 if written else max(x.nbytes for x in paged.values())):
        loaded = {key: _loaded(x) for key, x in paged.items()}
        real = internals.tree_map_only(PagedTensor, lambda x: loaded[id(x)], (args, kwargs))
        edited = [x for x in written if isinstance(x, PagedTensor)]
        if torch.Tag.inplace_view not in op.tags:
            for tensor in edited:
                pager.edited(tensor.ref.page)
        result = op(*real[0], **real[1])
        if op.namespace == "c10d":
            internals.wait_for_collective(result)
        for tensor in edited:
            _follow_layout(tensor, loaded[id(tensor)])
        given = {id(x): x for x in tensors} | {id(x): paged[key] for key, x in loaded.items()}

        def output(tensor: Tensor) -> Tensor:
            if id(tensor) in given:
                return given[id(tensor)]
            if pager.in_method and tensor.device == pager.where and is_worth_paging(tensor):
                return on_page(pager.add(whole_storage(tensor)), tensor)
            return tensor

        return internals.tree_map_only(Tensor, output, result)


def _with_own_pages(pager: Pager, op: Any, args: Any, kwargs: Any) -> Any:
    """Return the arguments with plain copies in place of other optimizers' paged tensors.

    The tensors that stay paged are those of the pager that is written to, or else of ``pager``.
    """
    written = internals.tree_leaves(internals.written_arguments(op, args, kwargs))
    pager = next((x.ref.pager for x in written if isinstance(x, PagedTensor)), pager)
    return internals.tree_map_only(
        PagedTensor, lambda x: x if x.ref.pager is pager else plain_copy(x), (args, kwargs)
    )


def _follow_layout(tensor: PagedTensor, loaded: Tensor) -> None:
    """Give a paged tensor the shape that ``t_``, ``unsqueeze_`` or the like gave ``loaded``."""
    values = tensor.ref.page.values
    assert values is not None
    if (loaded.shape, loaded.stride()) == (tensor.shape, tensor.stride()):
        return
    if loaded.numel() > tensor.numel():
        raise Unsupported("An optimizer's tensors cannot grow in place. Make a new tensor instead.")
    like = loaded.new_empty(tensor.ref.page.nbytes // loaded.itemsize, device="meta")
    offset = (loaded.data_ptr() - values.data_ptr()) // loaded.itemsize
    like = like.as_strided(loaded.shape, loaded.stride(), offset)
    dispatch.set_data(tensor, on_page(tensor.ref, like))

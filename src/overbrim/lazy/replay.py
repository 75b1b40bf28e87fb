"""Turns a history into bytes, holding each intermediate no longer than it is needed."""

import contextlib
import contextvars
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from overbrim.errors import Unsupported
from overbrim.lazy.history import Geometry, LazyStorage, Operand, RecordedOp, Version
from overbrim.platform.torch_private.dispatch import tree_leaves, tree_map_only


class ReplayCache:
    """The last few storages that a constructor read, or that went into them.

    Without it a loop that reads as it goes, such as rejection sampling, replays all its earlier
    rounds in each round. Each ``lazy_init`` has its own, used only by its thread. Entries are never
    written to, and together take at most 16 MiB or three times the largest.
    """

    _MIN_BYTES = 16 << 20
    _TENSORS = 3

    def __init__(self) -> None:
        self.storages = weakref.WeakKeyDictionary[Version, UntypedStorage]()
        self._owners = weakref.WeakKeyDictionary[Version, weakref.ref[LazyStorage]]()

    def track(self, lazy_storage: LazyStorage) -> None:
        assert lazy_storage.version is not None
        self._owners[lazy_storage.version] = weakref.ref(lazy_storage)

    def _is_current(self, version: Version) -> bool:
        owner = self._owners[version]() if version in self._owners else None
        return owner is not None and owner.version is version

    def offer(self, version: Version, value: UntypedStorage) -> None:
        """Keep the value if some tensor still holds it, since only then can it be read again."""
        if not self._is_current(version):
            return
        self.storages[version] = value
        kept = list(self.storages)
        budget = max(self._MIN_BYTES, self._TENSORS * max(each.nbytes for each in kept))
        excess = sum(each.nbytes for each in kept) - budget
        for each in kept:
            if excess <= 0:
                break
            excess -= each.nbytes
            del self.storages[each]

    def drop_stale(self) -> None:
        for version in list(self.storages):
            if not self._is_current(version):
                del self.storages[version]


# The cache of the ``lazy_init`` that this thread is inside, if any.
active_cache = contextvars.ContextVar[ReplayCache | None]("active_cache", default=None)


def replay(target: Version, cache: ReplayCache | None = None) -> UntypedStorage:
    """The bytes of a version. With ``cache`` they may be shared, and are only to be read."""
    values = dict(cache.storages) if cache else {}
    schedule = _schedule(target, values)
    readers = Counter(version for recorded in schedule for version in recorded.inputs)
    readers[target] += 1
    values = {version: value for version, value in values.items() if version in readers}
    products = defaultdict(list)
    for version in readers:
        products[version.recorded].append(version)

    for recorded in schedule:
        readers.subtract(recorded.inputs)
        shared = {v for v in recorded.inputs if readers[v] or (cache and v in cache.storages)}
        values.update(_produce(recorded, products[recorded], values, shared))
        for version in recorded.inputs:
            if not readers[version]:
                del values[version]
        if cache:
            for version in products[recorded]:
                cache.offer(version, values[version])
    if cache:
        cache.drop_stale()
    return values[target]


def _schedule(target: Version, known: Mapping[Version, object]) -> list[RecordedOp]:
    """Depth first, longest chain first: unlike recorded order, that keeps few values alive."""
    order: list[RecordedOp] = []
    seen: set[RecordedOp] = set()
    stack = [] if target in known else [(target.recorded, False)]
    while stack:
        recorded, ready = stack.pop()
        if ready:
            order.append(recorded)
        elif recorded not in seen:
            seen.add(recorded)
            stack.append((recorded, True))
            needed = [version.recorded for version in recorded.inputs if version not in known]
            stack += [(each, False) for each in sorted(needed, key=lambda each: each.depth)]
    return order


def _produce(
    recorded: RecordedOp,
    products: list[Version],
    values: Mapping[Version, UntypedStorage],
    shared: set[Version],
) -> dict[Version, UntypedStorage]:
    storages: dict[int, UntypedStorage] = {}

    def bind(operand: Operand) -> Tensor:
        index, version = operand.storage_index, operand.version
        if index not in storages:
            if version is None:
                storages[index] = allocate(operand.nbytes, operand.device)
            elif index in recorded.written_storages and version in shared | aliased:
                storages[index] = values[version].clone()
            else:
                storages[index] = values[version]
        return operand.geometry.view(storages[index])

    # A deep copy is another storage with the same version: a write to one must spare the other.
    operands = [leaf for leaf in tree_leaves(recorded.arguments) if isinstance(leaf, Operand)]
    uses = Counter({each.storage_index: each.version for each in operands}.values())
    aliased = {version for version, count in uses.items() if count > 1}

    results = tree_leaves(_call(recorded, tree_map_only(Operand, bind, recorded.arguments)))
    taken = list(storages.values())
    made = {}
    for version in products:
        if version.geometry is None:
            made[version] = storages[version.index]
        else:
            made[version] = _with_recorded_geometry(results[version.index], version, taken)
            taken.append(made[version])
    return made


def _call(recorded: RecordedOp, arguments: dict[str, Any]) -> Any:
    with _default_dtype(recorded.default_dtype), torch.set_grad_enabled(recorded.grad_enabled):
        if recorded.draw is None:
            return recorded.function(**arguments)
        if "generator" in arguments:
            return recorded.function(**arguments | {"generator": recorded.draw.generator()})
        with recorded.draw.as_default():
            return recorded.function(**arguments)


def _with_recorded_geometry(
    result: Tensor, version: Version, taken: list[UntypedStorage]
) -> UntypedStorage:
    """Views were recorded against the strides that the meta kernel gave, which can differ."""
    geometry, storage = version.geometry, result.untyped_storage()
    assert geometry is not None
    if (tuple(result.shape), result.dtype) != (geometry.shape, geometry.dtype):
        raise Unsupported(
            f"{version.recorded.function} gave {result.dtype} {tuple(result.shape)}, but its meta "
            f"kernel promised {geometry.dtype} {geometry.shape}. Call it outside lazy_init(), on "
            "materialized tensors."
        )
    fits = Geometry.of(result) == geometry and storage.nbytes() >= version.nbytes
    if fits and not any(storage is other for other in taken):
        return storage
    storage = allocate(version.nbytes, result.device)
    geometry.view(storage).copy_(result)
    return storage


def allocate(nbytes: int, device: torch.device) -> UntypedStorage:
    return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    present = torch.get_default_dtype()
    if dtype == present:
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(present)

"""Turns a history into bytes, holding each intermediate no longer than it is needed."""

import contextlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from overbrim.errors import Unsupported
from overbrim.lazy.history import Contents, Layout, Operand, Step, Version
from overbrim.platform.torch_private.dispatch import tree_leaves, tree_map_only


class RecentValues:
    """The last few values that a constructor read, or that went into them.

    Without them a loop that reads as it goes, such as rejection sampling, replays all its earlier
    rounds in each round.
    """

    _MIN_BYTES = 16 << 20
    _TENSORS = 3

    def __init__(self) -> None:
        self.values: weakref.WeakKeyDictionary[Version, UntypedStorage] = (
            weakref.WeakKeyDictionary()
        )
        self._owners: weakref.WeakKeyDictionary[Version, weakref.ref[Contents]] = (
            weakref.WeakKeyDictionary()
        )

    def watch(self, contents: Contents) -> None:
        assert contents.version is not None
        self._owners[contents.version] = weakref.ref(contents)

    def _is_current(self, version: Version) -> bool:
        owner = self._owners[version]() if version in self._owners else None
        return owner is not None and owner.version is version

    def offer(self, version: Version, value: UntypedStorage) -> None:
        """Keep the value if some tensor still holds it, since only then can it be read again."""
        if not self._is_current(version):
            return
        self.values[version] = value
        kept = list(self.values)
        budget = max(self._MIN_BYTES, self._TENSORS * max(each.nbytes for each in kept))
        excess = sum(each.nbytes for each in kept) - budget
        for each in kept:
            if excess <= 0:
                break
            excess -= each.nbytes
            del self.values[each]

    def drop_stale(self) -> None:
        for version in list(self.values):
            if not self._is_current(version):
                del self.values[version]


def replay(target: Version, recent: RecentValues | None = None) -> UntypedStorage:
    """The bytes of a version. With ``recent`` they may be shared, and are only to be read."""
    values = dict(recent.values) if recent else {}
    steps = _schedule(target, values)
    readers = Counter(version for step in steps for version in step.inputs)
    readers[target] += 1
    values = {version: value for version, value in values.items() if version in readers}
    products = defaultdict(list)
    for version in readers:
        products[version.step].append(version)

    for step in steps:
        readers.subtract(step.inputs)
        shared = {v for v in step.inputs if readers[v] or (recent and v in recent.values)}
        values.update(_produce(step, products[step], values, shared))
        for version in step.inputs:
            if not readers[version]:
                del values[version]
        if recent:
            for version in products[step]:
                recent.offer(version, values[version])
    if recent:
        recent.drop_stale()
    return values[target]


def _schedule(target: Version, known: Mapping[Version, object]) -> list[Step]:
    """Depth first, longest chain first: unlike recorded order, that keeps few values alive."""
    order: list[Step] = []
    seen: set[Step] = set()
    stack = [] if target in known else [(target.step, False)]
    while stack:
        step, ready = stack.pop()
        if ready:
            order.append(step)
        elif step not in seen:
            seen.add(step)
            stack.append((step, True))
            needed = [version.step for version in step.inputs if version not in known]
            stack += [(each, False) for each in sorted(needed, key=lambda each: each.depth)]
    return order


def _produce(
    step: Step,
    products: list[Version],
    values: Mapping[Version, UntypedStorage],
    shared: set[Version],
) -> dict[Version, UntypedStorage]:
    slots: dict[int, UntypedStorage] = {}

    def bind(operand: Operand) -> Tensor:
        if operand.slot not in slots:
            if operand.version is None:
                slots[operand.slot] = allocate(operand.nbytes, operand.device)
            elif operand.slot in step.written_slots and operand.version in shared | aliased:
                slots[operand.slot] = values[operand.version].clone()
            else:
                slots[operand.slot] = values[operand.version]
        return operand.layout.view(slots[operand.slot])

    # A deep copy is another storage with the same version: a write to one must spare the other.
    operands = [leaf for leaf in tree_leaves(step.arguments) if isinstance(leaf, Operand)]
    uses = Counter({each.slot: each.version for each in operands}.values())
    aliased = {version for version, count in uses.items() if count > 1}

    results = tree_leaves(_call(step, tree_map_only(Operand, bind, step.arguments)))
    taken = list(slots.values())
    made = {}
    for version in products:
        if version.layout is None:
            made[version] = slots[version.index]
        else:
            made[version] = _as_promised(results[version.index], version, taken)
            taken.append(made[version])
    return made


def _call(step: Step, arguments: dict[str, Any]) -> Any:
    with _default_dtype(step.default_dtype), torch.set_grad_enabled(step.grad_enabled):
        if step.draw is None:
            return step.function(**arguments)
        if "generator" in arguments:
            return step.function(**arguments | {"generator": step.draw.generator()})
        with step.draw.as_default():
            return step.function(**arguments)


def _as_promised(result: Tensor, version: Version, taken: list[UntypedStorage]) -> UntypedStorage:
    """Views were recorded against the strides that the meta kernel gave, which can differ."""
    layout, storage = version.layout, result.untyped_storage()
    assert layout is not None
    if (tuple(result.shape), result.dtype) != (layout.shape, layout.dtype):
        raise Unsupported(
            f"{version.step.function} gave {result.dtype} {tuple(result.shape)}, but its meta "
            f"kernel promised {layout.dtype} {layout.shape}. Call it outside lazy_init(), on "
            "materialized tensors."
        )
    fits = Layout.of(result) == layout and storage.nbytes() >= version.nbytes
    if fits and not any(storage is other for other in taken):
        return storage
    storage = allocate(version.nbytes, result.device)
    layout.view(storage).copy_(result)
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

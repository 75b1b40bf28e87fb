"""The search for a chunk size, and ``ChunkManager``, which gives access to the engine's chunks.

Whatever their names say, the search's sizes count elements.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn

from overbrim.chunks.chunk import Chunk
from overbrim.compat.devices import DeviceLike, get_current_device, resolve
from overbrim.compat.distributed.groups import UserGroup
from overbrim.compat.gemini.data_parallel import is_ignored
from overbrim.compat.gemini.params_as_grads import ParamsAsGrads
from overbrim.compat.options import later_keywords, refuse_unless_neutral
from overbrim.compat.utils import print_rank_0
from overbrim.engine import Engine
from overbrim.errors import InvalidInput
from overbrim.placement import Tier

ChunkConfig = dict[int, dict[str, Any]]


@later_keywords(
    "strict_ddp_flag",
    "memstas",
    search_range_m="search_range_mb",
    search_interval="search_interval_byte",
    min_chunk_size_m="min_chunk_size_mb",
)
def search_chunk_configuration(
    model: nn.Module,
    search_range_mb: float,
    search_interval_byte: int,
    min_chunk_size_mb: float = 32,
    filter_exlarge_params: bool = True,
    *,
    process_group: dist.ProcessGroup | None = None,
) -> tuple[ChunkConfig, int]:
    """Return ``({dp_degree: {"chunk_size", "keep_gathered"}}, elements of padding)``.

    It tries sizes ``search_interval_byte`` apart over ``search_range_mb``, from the larger of
    ``min_chunk_size_mb`` and the largest parameter. "mb" is 2**20 elements.
    ``filter_exlarge_params`` leaves out those more than three deviations above the mean. A negative
    size or an interval under 1 raises ``InvalidInput``.

        config, wasted = search_chunk_configuration(model, 1, 100)
    """
    if search_range_mb < 0 or min_chunk_size_mb < 0 or search_interval_byte < 1:
        raise InvalidInput("A chunk search needs a positive interval, and no negative size.")
    sizes = np.array([p.numel() for p in model.parameters() if not is_ignored(p)], dtype=np.int64)
    least, degree = round(min_chunk_size_mb * 2**20), UserGroup(process_group).size
    if sizes.sum() < max(least, 1):
        return {degree: {"chunk_size": int(sizes.sum()), "keep_gathered": True}}, 0
    if filter_exlarge_params:
        sizes = sizes[sizes <= sizes.mean() + 3 * sizes.std()]
    start = max(least, int(sizes.max()))
    candidates = np.arange(start, start + round(search_range_mb * 2**20) + 1, search_interval_byte)
    wasted = _padding(sizes, candidates)
    best = int(wasted.argmin())  # The first of equals, which is the smallest.
    config = {"chunk_size": int(candidates[best]), "keep_gathered": False}
    return {degree: config}, int(wasted[best])


def _padding(sizes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Pack by next fit, for all candidates at once."""
    left, chunks = np.zeros_like(candidates), np.zeros_like(candidates)
    for size in sizes:
        opens = left < size
        chunks += opens
        left = np.where(opens, candidates, left) - size
    return chunks * candidates - sizes.sum()


@dataclass(frozen=True)
class ManagedChunk:
    """One of the engine's chunks, under the old names."""

    manager: ChunkManager
    chunk: Chunk

    @property
    def chunk_size(self) -> int:
        return self.chunk.numel

    @property
    def chunk_mem(self) -> int:
        return self.chunk.nbytes

    @property
    def keep_gathered(self) -> bool:
        return self.chunk.resident

    @property
    def is_gathered(self) -> bool:
        return self.chunk.resident or self.chunk in self.manager.accessed

    @property
    def device_type(self) -> str:
        return "cuda" if self.is_gathered or self.chunk.placement.tier is Tier.DEVICE else "cpu"

    def get_tensors(self) -> list[nn.Parameter]:
        return [slot.param for slot in self.chunk.slots]


class ChunkManager:
    """The chunks of one ``ZeroDDP``. ``config`` is what ``search_chunk_configuration`` gives.

    ``init_device`` changes nothing, since chunks are filled where the policy keeps them. Only the
    training thread calls it. The engine holds one pin on each chunk in ``accessed``. Wrapping a
    second model with it, or a ``config`` that lacks the number of ranks, raises ``InvalidInput``.

        config, _ = search_chunk_configuration(module, 1, 100)
        model = ZeroDDP(module, GeminiManager("cpu", ChunkManager(config)))
    """

    @later_keywords(
        "reuse_fp16_chunk",
        "max_prefetch",
        neutral={"fp8_communication": False},
        chunk_configuration="config",
    )
    def __init__(self, config: ChunkConfig, init_device: DeviceLike | None = None) -> None:
        self.config = {degree: dict(settings) for degree, settings in config.items()}
        self.device = get_current_device() if init_device is None else resolve(init_device)
        self.accessed: set[Chunk] = set()
        self._engine: Engine | None = None

    def settings(self, dp_degree: int) -> tuple[int, bool]:
        """Return the chunk size in elements, and whether chunks are kept gathered."""
        if self._engine is not None:
            raise InvalidInput("This ChunkManager serves a model already. Make one for each.")
        if "chunk_size" not in self.config.get(dp_degree, {}):
            raise InvalidInput(
                f"The chunk configuration has no chunk_size for {dp_degree} ranks. Take it from "
                "search_chunk_configuration, after launch."
            )
        settings = self.config[dp_degree]
        if unknown := set(settings) - {"chunk_size", "keep_gathered"}:
            raise InvalidInput(f"A chunk configuration has no setting {min(unknown)!r}.")
        return int(settings["chunk_size"]), bool(settings.get("keep_gathered", False))

    def attach(self, engine: Engine, as_grads: ParamsAsGrads, *, keeps_idle: bool) -> None:
        self._engine, self._as_grads, self._keeps_idle = engine, as_grads, keeps_idle

    def get_chunk(self, tensor: Tensor) -> ManagedChunk:
        """Return a parameter's chunk. An ignored or unknown one raises ``InvalidInput``."""
        if self._engine is None or (slot := self._engine.slot_of(tensor)) is None:
            raise InvalidInput(
                "This tensor is in no chunk: it is ignored, or its model is not wrapped with "
                "this ChunkManager."
            )
        return ManagedChunk(self, slot.chunk)

    @later_keywords(tensors="params")
    def get_chunks(self, params: Iterable[Tensor]) -> tuple[ManagedChunk, ...]:
        """Return the chunks of ``params``, each once, in order of first appearance."""
        return tuple(dict.fromkeys(map(self.get_chunk, params)))

    @later_keywords("async_access")
    def access_chunk(self, chunk: ManagedChunk) -> None:
        """Keep a chunk whole on the device until it is released, or the next backward or step."""
        assert self._engine is not None
        if chunk.chunk not in self.accessed:
            self._engine.pin(chunk.chunk)
            self.accessed.add(chunk.chunk)
            self.evict_idle()
        self._as_grads.gather([chunk.chunk])

    def release_chunk(self, chunk: ManagedChunk) -> None:
        """Undo ``access_chunk``, and keep what was written to its gradients."""
        if self._engine is not None and chunk.chunk in self.accessed:
            self.accessed.remove(chunk.chunk)
            self._engine.unpin(chunk.chunk)
            if not chunk.keep_gathered:
                self._as_grads.scatter([chunk.chunk])
            self.evict_idle()

    def release_all(self) -> None:
        while self._engine is not None and self.accessed:
            self._engine.unpin(self.accessed.pop())

    def evict_idle(self) -> None:
        if self._engine is not None and not self._keeps_idle:
            self._engine.evict_idle()

    @property
    def accessed_mem(self) -> int:
        """Return the bytes of the chunks that are accessed or kept gathered."""
        chunks = {slot.chunk for slot in self._engine.all_slots()} if self._engine else ()
        return sum(chunk.nbytes for chunk in chunks if chunk.resident or chunk in self.accessed)

    @property
    def total_mem(self) -> dict[str, int]:
        """Return the bytes of this rank's working weights and masters, by tier."""
        device, host = (0, 0) if self._engine is None else self._engine.weight_bytes()
        return {"cpu": host, "cuda": device}


@later_keywords(
    "strict_ddp_flag",
    "memstas",
    "reuse_fp16_chunk",
    "max_prefetch",
    search_range_m="search_range_mb",
    min_chunk_size_m="min_chunk_size_mb",
    search_interval="hidden_dim",
)
def init_chunk_manager(
    model: nn.Module,
    init_device: DeviceLike | None = None,
    hidden_dim: int | None = None,
    search_range_mb: float | None = None,
    min_chunk_size_mb: float | None = None,
    filter_exlarge_params: bool | None = None,
    *,
    process_group: dist.ProcessGroup | None = None,
    verbose: bool = False,
    **unknown: Any,
) -> ChunkManager:
    """Return a ``ChunkManager`` with the result of ``search_chunk_configuration`` for ``model``.

    ``hidden_dim`` is the search interval, 1024 by default. The range and the minimum default to 32.
    An unknown option raises ``Unsupported``.

        chunk_manager = init_chunk_manager(module, hidden_dim=4096)
    """
    refuse_unless_neutral("init_chunk_manager", unknown, {})
    config, wasted = search_chunk_configuration(
        model,
        32 if search_range_mb is None else search_range_mb,
        hidden_dim or 1024,
        32 if min_chunk_size_mb is None else min_chunk_size_mb,
        filter_exlarge_params is not False,
        process_group=process_group,
    )
    if verbose:
        print_rank_0(f"Chunks: {config}, with {wasted} elements of padding.")
    return ChunkManager(config, init_device)

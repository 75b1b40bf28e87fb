"""``MemStatsCollector``."""

from __future__ import annotations

import torch

from overbrim.compat.legacy_zero.tensors import live_params


class MemStatsCollector:
    """Lists of device bytes, with one entry for each ``sample_memstats`` during a collection.

    Model data is what all ``col_attr`` hold. Without a GPU, nothing else can be measured. Op hooks
    sample from the training thread and from autograd's, never at once.

        collector.start_collection()
        collector.sample_memstats()
        peak_bytes = max(collector.overall_cuda)
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Empty the lists, and end any collection."""
        self.model_data_cuda: list[int] = []
        self.overall_cuda: list[int] = []
        self.non_model_data_cuda: list[int] = []
        self._collecting = False

    def start_collection(self) -> None:
        self._collecting = True

    def finish_collection(self) -> None:
        self._collecting = False

    def sample_memstats(self) -> None:
        """Add an entry to each list. Outside a collection it does nothing."""
        if not self._collecting:
            return
        model = sum(each.get_memory_usage()[0] for each in live_params if not each.is_deferred)
        overall = torch.cuda.memory_allocated() if torch.cuda.is_available() else model
        self.model_data_cuda.append(model)
        self.overall_cuda.append(overall)
        self.non_model_data_cuda.append(overall - model)

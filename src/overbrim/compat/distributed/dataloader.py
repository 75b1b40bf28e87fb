"""Data loaders that give each rank its part, in the order in which ColossalAI's did."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler

from overbrim.compat.distributed.coordinator import launched_group
from overbrim.compat.distributed.initialize import set_seed


def _seed_worker(seed: int, worker_id: int) -> None:
    set_seed(seed)


def rank_sampler(dataset: Dataset[Any], shuffle: bool, kind: Any = None) -> Any:
    world = launched_group()
    kind = kind or DistributedSampler
    return kind(dataset, num_replicas=world.size, rank=world.rank, shuffle=shuffle)


def seeded_loader(dataset: Dataset[Any], seed: int, **options: Any) -> DataLoader[Any]:
    options.setdefault("worker_init_fn", partial(_seed_worker, seed))
    return DataLoader(dataset, **options)


def get_dataloader(
    dataset: Dataset[Any],
    shuffle: bool = False,
    seed: int = 1024,
    add_sampler: bool = True,
    drop_last: bool = False,
    pin_memory: bool = False,
    num_workers: int = 0,
    **options: Any,
) -> DataLoader[Any]:
    """Return a loader of this rank's part of the data, or of all of it without ``add_sampler``.

    ``seed`` seeds the workers. The other arguments are ``DataLoader``'s.

        loader = get_dataloader(dataset, shuffle=True, batch_size=8)
    """
    options |= {"drop_last": drop_last, "pin_memory": pin_memory, "num_workers": num_workers}
    if add_sampler and launched_group().size > 1:
        return seeded_loader(dataset, seed, sampler=rank_sampler(dataset, shuffle), **options)
    return seeded_loader(dataset, seed, shuffle=shuffle, **options)

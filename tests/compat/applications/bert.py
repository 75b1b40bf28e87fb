"""A classifier with a criterion, a warm-up, and evaluation summed over the ranks."""

import colossalai
import torch
import torch.distributed as dist
from colossalai.accelerator import get_accelerator
from colossalai.booster.plugin import HybridParallelPlugin
from colossalai.cluster import DistCoordinator
from colossalai.nn.lr_scheduler import LinearWarmupLR
from colossalai.nn.optimizer import HybridAdam
from colossalai.utils import set_seed
from torch.utils.data import TensorDataset
from transformers import BertConfig, BertForSequenceClassification

from tests.compat.applications import arguments

BATCH, LR = 4, 1e-2


def build():
    set_seed(0)
    config = BertConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=8,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.2,
    )
    return BertForSequenceClassification(config)


def dataset(ranks):
    tokens = torch.randint(32, (4 * BATCH * ranks, 6), generator=torch.Generator().manual_seed(1))
    return TensorDataset(tokens, tokens[:, 0] % 2)


def groups(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]


def main(argv=None):
    args, coordinator = arguments.parser().parse_args(argv), DistCoordinator()
    booster, device = arguments.make_booster(args), get_accelerator().get_current_device()
    assert not (isinstance(booster.plugin, HybridParallelPlugin) and booster.plugin.pp_size > 1)
    with coordinator.priority_execution():
        data = dataset(coordinator.world_size)
    loader = booster.plugin.prepare_dataloader(data, BATCH, shuffle=True, drop_last=True)
    model = build().to(device)
    optimizer = HybridAdam(groups(model), lr=LR, eps=1e-2)
    scheduler = LinearWarmupLR(optimizer, total_steps=len(loader), warmup_steps=1)
    model, optimizer, criterion, loader, scheduler = booster.boost(
        model, optimizer, torch.nn.CrossEntropyLoss(), loader, scheduler
    )
    for tokens, labels in loader:
        booster.backward(criterion(model(tokens.to(device)).logits, labels.to(device)), optimizer)
        arguments.step(booster, optimizer)
        scheduler.step()

    model.eval()
    total = torch.zeros(1, device=device)
    with torch.no_grad():
        for tokens, labels in loader:
            total += criterion(model(tokens.to(device)).logits, labels.to(device))
    dist.all_reduce(total)
    booster.save_model(model, f"{args.save}/model.pt")
    return total.item() / len(loader) / coordinator.world_size, optimizer.get_grad_norm()


if __name__ == "__main__":
    colossalai.launch_from_torch(seed=42)
    DistCoordinator().print_on_master(main())

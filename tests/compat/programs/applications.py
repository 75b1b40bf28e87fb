"""Run each application with each plugin, and compare with plain PyTorch on all ranks' batches."""

import copy
import math

import peft
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM

from tests.compat.applications import bert, llama, lora, resnet
from tests.compat.applications.arguments import MAX_NORM
from tests.support.quantized import round_matrices

# The error of the whole change of the weights, as a share of that change: 16 roundings' worth.
ROUNDING = {"bf16": 16 * 2**-8, "fp16": 16 * 2**-11}


def runs(name, variants):
    """Yield a folder, the flags and the precision for each "plugin precision [flag]"."""
    for variant in variants.split(", "):
        plugin, precision, *flags = variant.split()
        folder = f"{name}-{dist.get_world_size()}/{'-'.join(variant.split())}"
        yield folder, ["--plugin", plugin, "--precision", precision, *flags], precision


def batches(data, size, epoch=None):
    """Return, for each step, every rank's batch."""
    ranks, loaders = dist.get_world_size(), []
    for rank in range(ranks):
        sampler = DistributedSampler(data, ranks, rank, shuffle=epoch is not None)
        sampler.set_epoch(epoch or 0)
        loaders.append(DataLoader(data, size, sampler=sampler))
    return list(zip(*loaders, strict=True))


def plain_step(model, optimizer, rate, losses):
    torch.stack(losses).mean().backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.step()
    optimizer.zero_grad()
    return norm.item()


def assert_trained_alike(state, plain, start, precision, run):
    expected = plain.state_dict()
    if precision == "fp32":
        assert_close(dict(state), dict(expected), rtol=0, atol=1e-5, msg=lambda m: f"{run}: {m}")
        return
    names = [name for name, param in plain.named_parameters() if param.requires_grad]
    error = torch.cat([(state[name] - expected[name]).flatten() for name in names]).norm()
    change = torch.cat([(start[name] - expected[name]).flatten() for name in names]).norm()
    assert error < ROUNDING[precision] * change, (run, error / change)


def check_bert():
    plain, data = bert.build(), bert.dataset(dist.get_world_size())
    start = copy.deepcopy(plain.state_dict())
    optimizer = torch.optim.AdamW(bert.groups(plain), eps=1e-2)
    for factor, step in zip((1 / 2, 1, 2 / 3, 1 / 3), batches(data, bert.BATCH, 0), strict=True):
        losses = [cross_entropy(plain(tokens).logits, labels) for tokens, labels in step]
        norm = plain_step(plain, optimizer, factor * bert.LR, losses)
    loss = cross_entropy(plain(data.tensors[0]).logits, data.tensors[1]).item()
    variants = "gemini fp16, zero1 fp32, ddp bf16, fsdp fp32, hybrid0 fp16"
    for folder, flags, precision in runs("bert", variants):
        figures = bert.main([*flags, "--save", folder])
        assert_trained_alike(torch.load(f"{folder}/model.pt"), plain, start, precision, folder)
        assert_close(figures, (loss, norm), rtol=ROUNDING.get(precision, 1e-5), atol=0)


def plain_resnet(synchronized):
    """Each rank normalizes by its own batch, and rank 0's statistics are saved; or all by all."""
    plain, data = resnet.build(checkpoint=False), resnet.dataset(dist.get_world_size())
    optimizer = torch.optim.SGD(plain.parameters(), resnet.LR, momentum=0.9)
    for epoch, factor in enumerate((1, 0.5)):
        for step in batches(data, resnet.BATCH, epoch):
            if synchronized:
                step = [[torch.cat(column) for column in zip(*step, strict=True)]]
            losses = []
            for rank, (images, labels) in enumerate(step):
                buffers = {name: b.clone() for name, b in plain.named_buffers() if rank}
                logits = torch.func.functional_call(plain, buffers, images)
                losses.append(cross_entropy(logits, labels))
            plain_step(plain, optimizer, factor * resnet.LR, losses)
    return plain


def check_resnet():
    start = resnet.build().state_dict()
    variants = "gemini_auto bf16, zero2 fp16 --offload, ddp fp32, fsdp bf16, hybrid1 fp32"
    for folder, flags, precision in runs("resnet", variants):
        with torch.backends.cudnn.flags():
            resnet.main([*flags, "--save", folder])
            resnet.main([*flags, "--load", folder, "--save", folder])
        plain = plain_resnet(synchronized="ddp" in flags)
        assert_trained_alike(torch.load(f"{folder}/model.pt"), plain, start, precision, folder)


def plain_llama(ranks_batches):
    plain, rates = (
        llama.build(),
        [1, *(0.1 + 0.45 * (1 + math.cos(t * math.pi / 3)) for t in range(3))],
    )
    optimizer = torch.optim.AdamW(plain.parameters(), eps=1e-2, weight_decay=0.1)
    for step, factor in enumerate(rates):
        micro = [t for each in ranks_batches[2 * step : 2 * step + 2] for t in each]
        plain_step(plain, optimizer, factor * llama.LR, [plain(t, labels=t).loss for t in micro])
    return plain


def check_llama():
    start = llama.build().state_dict()
    plain = plain_llama(batches(llama.dataset(dist.get_world_size()), llama.BATCH))
    variants = "gemini bf16 --offload, zero1 bf16, ddp fp32 --offload, fsdp fp32, hybrid2 fp16"
    for folder, flags, precision in runs("llama", variants):
        llama.main([*flags, "--save", f"{folder}/half"])
        llama.main([*flags, "--load", f"{folder}/half", "--save", folder])
        loaded = AutoModelForCausalLM.from_pretrained(f"{folder}/model")
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert_trained_alike(loaded.state_dict(), plain, start, precision, folder)


def compare_adapters(name, variants, make_base, *more_flags):
    pretrained = f"{name}-{dist.get_world_size()}/base"
    llama.build().save_pretrained(pretrained)
    dist.barrier()
    plain = peft.get_peft_model(make_base(), lora.lora_config())
    start = copy.deepcopy(plain.state_dict())
    optimizer = torch.optim.AdamW(plain.parameters(), eps=1e-2, weight_decay=0)
    for step in batches(llama.dataset(dist.get_world_size()), lora.BATCH):
        plain_step(plain, optimizer, lora.LR, [plain(t, labels=t).loss for t in step])
    for folder, flags, precision in runs(name, variants):
        lora.main([*flags, *more_flags, "--pretrained", pretrained, "--save", folder])
        loaded = peft.PeftModel.from_pretrained(make_base(), folder, torch_device="cpu")
        assert_trained_alike(loaded.state_dict(), plain, start, precision, folder)


def check_lora():
    variants = "gemini bf16, zero2 fp32 --offload, ddp fp16, fsdp fp32, hybrid0 fp32"
    compare_adapters("lora", variants, llama.build)


def check_lora_on_four_bits():
    def rounded():
        return round_matrices(llama.build(), "nf4")

    variants = "gemini fp16 --offload, zero1 fp32, ddp fp32, fsdp bf16, hybrid1 fp32"
    compare_adapters("qlora", variants, rounded, "--four-bits")

"""Sample from a prepared model and from its plain twin."""

import copy

import torch

from tests.support.models import VOCAB, language_loss
from tests.support.training import adamw, place, prepare
from tests.support.training_cases import device


def sharpened(model):
    """The stock initialization makes attention nearly even, which hides a wrong position."""
    with torch.no_grad():
        for name, param in model.named_parameters():
            param.mul_(6 if param.dim() > 1 and "lora" not in name else 1)
    return model


def twins(build, *, trains=True, **options):
    """Return a prepared model and a plain one, each with its optimizer."""
    torch.manual_seed(0)
    model = sharpened(build()).eval()
    plain = copy.deepcopy(model).to(device())
    return prepare(model, adamw(model) if trains else None, **options), (plain, adamw(plain))


def prompts(length=5, rows=3):
    """The first row is padded on the left."""
    ids = torch.randint(3, VOCAB, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    return {"input_ids": ids.to(device()), "attention_mask": mask.to(device())}


def sample(model, length=5, rows=3, new=6, **options):
    """Return the tokens, each step's logits, and the next number of the random stream."""
    torch.manual_seed(1)
    settings = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": True, "use_cache": True}
    settings |= {"pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**prompts(length, rows), **settings | options)
    return (
        output.sequences,
        output.logits and torch.stack(output.logits),
        torch.rand(1, device=device()),
    )


def assert_samples_alike(model, plain, *args, **options):
    ours, theirs = (sample(each, *args, **options) for each in (model, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def step_both(ours, theirs, seed=0):
    """Train the twins for one step. The plain one averages all ranks' losses."""
    rank, count = place()
    for (model, optimizer), players in ((ours, [rank]), (theirs, range(count))):
        for player in players:
            generator = torch.Generator().manual_seed(10 * seed + player)
            (language_loss(model, generator, 0, player) / len(players)).backward()
        optimizer.step()
        optimizer.zero_grad()

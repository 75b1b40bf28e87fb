"""Small hybrids, and a count of the calls of our scan."""

import copy
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
import transformers as hf

from overbrim.ops.linear_attention import operators
from tests.support.architectures import VOCAB, init_unit_embeddings, small_settings
from tests.support.training import adamw, prepare
from tests.support.training_cases import device

# The first row's sequences end inside a chunk and at its end. One is shorter than the convolution.
LENGTHS = (5, 59, 2, 9), (75,)
_SMALLER = {
    "qwen3_5_text": {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "num_hidden_layers": 3,
    },
    "bamba": {},
}
KINDS = list(_SMALLER)


def remember_long(model):
    """At their initial rates, many heads forget a token at once, which would hide a leak."""
    for name, param in model.named_parameters():
        if name.endswith("A_log"):
            param.data.uniform_(-5, 0)
        elif name.endswith(("conv1d.weight", "conv1d.bias")):
            param.data.normal_(std=0.5)
    init_unit_embeddings(model)
    return model


def build(kind, **changes):
    torch.manual_seed(0)
    config = hf.CONFIG_MAPPING[kind].from_dict(small_settings(kind, 3) | _SMALLER[kind] | changes)
    return remember_long(hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def pair(kind, switch=lambda model: model, changes=None, **options):
    """Return a plain model and its prepared copy."""
    plain = build(kind, **changes or {})
    model = switch(copy.deepcopy(plain))
    prepare(model, adamw(model), **options)
    return plain.to(device()), model


def tokens(length=75, rows=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCAB, (rows, length), generator=generator).to(device())


def positions():
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS]).to(device())


def each_alone(model, ids):
    """Return the logits of packed rows, from a forward for each sequence."""
    rows = (row[None].split(lengths, 1) for row, lengths in zip(ids, LENGTHS, strict=True))
    logits = ([model(input_ids=each, use_cache=False).logits for each in row] for row in rows)
    return torch.cat([torch.cat(row, 1) for row in logits])


def loss_of(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


def take_gradients(model):
    named = model.named_parameters()
    found = {name: p.grad.clone() for name, p in named if p.grad is not None}
    model.zero_grad()
    return found


def results(model, logits, ids):
    (loss := loss_of(logits, ids)).backward()
    return loss.detach(), take_gradients(model)


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@contextmanager
def scans():
    """Yield a mock that counts the runs of our scan, forward and backward."""
    with mock.patch.object(operators, "scan_backend", wraps=operators.scan_backend) as backend:
        yield backend

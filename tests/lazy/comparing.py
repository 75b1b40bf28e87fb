"""Builds a model eagerly and lazily from one seed, and compares all that the two hold."""

import torch
from torch import nn

from overbrim.lazy import is_lazy, lazy_init, materialize


def generator_states():
    cuda = [torch.cuda.get_rng_state()] if torch.cuda.is_available() else []
    return [state.tolist() for state in (torch.get_rng_state(), *cuda)]


def build_both(build, device="cpu"):
    torch.manual_seed(3)
    with torch.device(device):
        eager = build()
    expected = generator_states()
    torch.manual_seed(3)
    with torch.device(device), lazy_init():
        lazy = build()
    assert generator_states() == expected
    return eager, lazy


def held(value, path=""):
    """Every tensor and plain value under a module, by path."""
    if isinstance(value, nn.Module):
        members = {k: v for k, v in vars(value).items() if not k.startswith("_")}
        members |= value._parameters | value._buffers | value._modules
    elif isinstance(value, dict):
        members = value
    elif isinstance(value, list | tuple):
        members = dict(enumerate(value))
    else:
        return {path: value} if isinstance(value, torch.Tensor | int | float | str) else {}
    return {k: v for name, each in members.items() for k, v in held(each, f"{path}/{name}").items()}


def tensors_of(model):
    return {path: value for path, value in held(model).items() if isinstance(value, torch.Tensor)}


def outline(tensor):
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]
    kind = isinstance(tensor, nn.Parameter), tensor.requires_grad
    return tensor.shape, strides, tensor.dtype, tensor.device, kind


def same_bits(actual, expected):
    def raw(tensor):
        dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
        return dense.view(-1).view(torch.uint8)

    return actual.shape == expected.shape and torch.equal(raw(actual), raw(expected))


def sharing(model, key):
    groups = {}
    for path, tensor in tensors_of(model).items():
        if tensor.numel():
            groups.setdefault(key(tensor), []).append(path)
    return sorted(groups.values())


def assert_same(model, eager):
    actual, expected = held(model), held(eager)
    assert list(actual) == list(expected)
    for path, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert not is_lazy(actual[path]), path
            assert type(actual[path]) is type(value), path
            assert outline(actual[path]) == outline(value), path
            assert same_bits(actual[path], value), path
        else:
            assert actual[path] == value, path
    for key in (id, lambda tensor: tensor.untyped_storage().data_ptr()):
        assert sharing(model, key) == sharing(eager, key)


def assert_lazy_equals_eager(build, device="cpu"):
    eager, lazy = build_both(build, device)
    for path, tensor in tensors_of(eager).items():
        assert outline(tensors_of(lazy)[path]) == outline(tensor), path
    torch.manual_seed(99)
    before, parameters = generator_states(), list(lazy.parameters())
    assert materialize(lazy) is lazy
    assert generator_states() == before
    assert list(map(id, lazy.parameters())) == list(map(id, parameters))
    assert_same(lazy, eager)
    return eager, lazy

import peft
import pytest
import torch
import transformers as hf
from torch import nn

from overbrim.blocks.search import find_blocks
from tests.support.models import MODELS, llama


def names(model):
    by_module = {module: name for name, module in model.named_modules()}
    return [by_module[block] for block in find_blocks(model)]


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama", ["LlamaDecoderLayer"] * 2),
        ("gpt2", ["GPT2Block"] * 2),
        ("bert", ["BertLayer"] * 2),
        ("t5", ["T5Block"] * 4),
        ("vit", ["ViTLayer"] * 2),
        ("whisper", ["WhisperEncoderLayer", "WhisperDecoderLayer"]),
        ("mixtral", ["MixtralDecoderLayer"] * 2),
    ],
)
def test_transformers(name, expected):
    assert [type(block).__name__ for block in find_blocks(MODELS[name].build())] == expected


def test_resnet():
    model = hf.ResNetModel(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 2]))
    assert names(model) == [f"encoder.stages.{s}.layers.{i}" for s, i in [(0, 0), (1, 0), (1, 1)]]


def test_peft():
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2))
    assert names(model) == [f"base_model.model.model.layers.{i}" for i in range(2)]


def test_plain_models():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    assert names(nn.TransformerEncoder(layer, 2)) == ["layers.0", "layers.1"]
    assert names(nn.Sequential(nn.Linear(2, 2), mlp(), mlp(), nn.Linear(2, 2))) == ["1", "2"]
    assert names(nn.Sequential(mlp(), torch.compile(mlp(), backend="eager"))) == ["0", "1"]
    rows = nn.Sequential(nn.Sequential(mlp(), mlp()), nn.Sequential(mlp(), mlp()))
    assert names(rows) == ["0.0", "0.1", "1.0", "1.1"]


def test_experts_are_not_blocks():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.specialists = nn.ModuleList(mlp() for _ in range(3))

        def forward(self, x):
            return sum(each(x) for each in self.specialists)

    assert names(nn.Sequential(Layer(), Layer())) == ["0", "1"]


def test_none():
    assert names(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2), nn.Tanh())) == []
    assert names(nn.Linear(2, 2)) == []

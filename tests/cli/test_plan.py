import json
import sys
from pathlib import Path

import pytest
import torch

from overbrim import Config
from overbrim.forecast import machine
from overbrim.platform.gpu_models import GPU_MODELS

BATCH = ("--batch-size", 2, "--seq-len", 512)
GIB = 1 << 30


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def write_model(folder="model", **settings):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4}
    Path(folder).mkdir()
    config = {"model_type": "llama", "num_attention_heads": 16, **sizes, **settings}
    Path(folder, "config.json").write_text(json.dumps(config))
    return folder


def figures(command, *arguments):
    outcome = command("plan", *arguments, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_it_says_what_it_assumes(command):
    out = command("plan", write_model("[b]model"), *BATCH).out
    for words in ("[b]model", "no GPU here", "80 GB GPU", "125.00 GiB", "4 kept", "tokens/s"):
        assert words in out
    given = command("plan", "[b]model", *BATCH, "--device-memory", "4GiB", "--host-memory", "9GiB")
    assert given.status == 0 and "assumed" not in given.out


def test_a_disk_or_int8_makes_room(command):
    small = (write_model(), *BATCH, "--device-memory", "3GiB", "--host-memory", "2GiB")
    command("plan", *small).assert_refused("set disk_dir to a folder with")
    found = figures(command, *small, "--disk-space", "1000TB")
    stored = sum(found[f"{tier}_state_bytes"] for tier in ("device", "host", "disk"))
    assert found["disk_state_bytes"] > 0 and 14 < stored / found["parameters"] < 17
    assert figures(command, *small, "--moments", "int8")["disk_state_bytes"] == 0
    assert "Disk " in command("plan", *small, "--disk-dir", "new").out and not Path("new").exists()


def test_options_reach_the_plan(command):
    model = f"{write_model()}/config.json"
    plain = figures(command, model, *BATCH)
    assert plain["fits"] and not plain["modelled"] and not plain["rates_measured"]
    assert plain["device_state_bytes"] == pytest.approx(14 * plain["parameters"], rel=0.001)
    options = ("--precision", "fp32", "--activations", "recompute", "--state", "host")
    other = figures(command, model, *BATCH, *options, "--weights", "streamed", "--micro-batches", 3)
    assert other["host_state_bytes"] == pytest.approx(16 * other["parameters"], rel=0.001)
    assert other["streamed_parameters"] == other["parameters"]
    assert other["recomputed_blocks"] == 4
    assert other["tokens_per_second"] * other["step_seconds"] == pytest.approx(3 * 2 * 512)


def test_a_70b_model_on_64_ranks(command):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    model = write_model(**sizes, num_attention_heads=64, num_key_value_heads=8, vocab_size=128256)
    found = figures(command, model, "--batch-size", 1, "--seq-len", 8192, "--ranks", 64)
    assert round(found["parameters"] / 1e9, 1) == 70.6
    assert found["modelled"] and found["peak_device_bytes"] < 80 * GIB
    assert found["device_state_bytes"] + found["host_state_bytes"] > 14 * found["parameters"] / 64
    assert any("more than the 2048 positions" in note for note in found["notes"])


def test_the_memory_that_a_refusal_asks_for_is_enough(command):
    arguments = write_model(), *BATCH, "--device-memory", "2GiB"
    outcome = command("plan", *arguments, "--host-memory", "1GiB", "--json")
    outcome.assert_refused("does not fit", "has 2.00 GiB", "has 1.00 GiB")
    refusal = json.loads(outcome.out)
    assert refusal["fits"] is False
    size = refusal["reason"].split("raise host_memory to '")[1].split("'")[0]
    assert figures(command, *arguments, "--host-memory", size)["fits"]


def test_bad_input_is_refused(command, monkeypatch):
    Path("empty").mkdir()
    Path("broken.json").write_text("{")
    command("plan", "./[absent]", *BATCH).assert_refused("[absent]", "does not exist")
    command("plan", "empty", *BATCH).assert_refused("no config.json")
    command("plan", "broken.json", *BATCH).assert_refused("Cannot read the config")
    command("plan", write_model("vit", model_type="vit"), *BATCH).assert_refused("overbrim.plan")
    odd = write_model("odd", vocab_size=-1, bos_token_id=None, eos_token_id=None)  # No warnings.
    command("plan", odd, *BATCH).assert_refused("Cannot")
    command("plan", write_model(), *BATCH, "--host-memory", "lots").assert_refused("not a size")
    command("plan", "model", *BATCH, "--activations", "drop").assert_refused("recompute")
    monkeypatch.setitem(sys.modules, "transformers", None)
    command("plan", "model", *BATCH).assert_refused("pip install")


def test_a_named_card_has_its_own_memory_and_speed(command, monkeypatch):
    model = write_model()
    assumed = figures(command, model, *BATCH)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # The name wins over a GPU here.
    monkeypatch.setattr(machine, "measure_rates", None)
    cards = [machine.find_machine(None, Config(), 1, each) for each in GPU_MODELS]
    assert [round(each.device_bytes / GIB) for each in cards] == [
        22,
        22,
        30,
        21,
        43,
        38,
        78,
        78,
        139,
    ]
    assert [each.rates.link_bytes_per_second for each in cards[1:3]] == [20.5e9, 41e9]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    names = "h200", "NVIDIA H100 80GB HBM3", "A100-SXM4-80GB", "GeForce RTX 4090", "3090"
    found = [figures(command, model, *BATCH, "--gpu", name) for name in names]
    seconds = [each["step_seconds"] for each in found]
    assert seconds == sorted(set(seconds)) and seconds[1] == assumed["step_seconds"]
    assert all("estimates" in each["notes"][0] for each in found)
    command("plan", model, *BATCH, "--gpu", "T4").assert_refused("T4 is unknown", "L40S")


@pytest.mark.parametrize(
    ("given", "host", "change", "flags"),
    [
        ((), "2GiB", "set moments='int8'", ("--moments", "int8")),
        (("--precision", "fp16"), "4GiB", "set precision='bf16'", ("--precision", "bf16")),
    ],
)
def test_a_refusal_names_the_settings_that_would_fit(command, given, host, change, flags):
    arguments = write_model(), *BATCH, "--device-memory", "3GiB", *given, "--host-memory"
    command("plan", *arguments, host).assert_refused(change)
    assert figures(command, *arguments, host, *flags)["fits"]
    assert change not in command("plan", *arguments, "1MiB").err


def test_max_is_a_length_that_fits_and_nearly_the_longest(command):
    budgets = ("--device-memory", "6GiB", "--host-memory", "4GiB", "--batch-size", 1)
    job = (write_model(num_hidden_layers=2), *budgets, "--seq-len")
    longest = figures(command, *job, "max")
    assert longest == figures(command, *job, longest["seq_len"])
    assert longest["seq_len"] > 16384
    command("plan", *job, longest["seq_len"] * 11 // 10).assert_refused("does not fit")
    command("plan", *job, "long").assert_refused("--seq-len 'long'", "max")

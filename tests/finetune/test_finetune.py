import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.testing import assert_close

import overbrim
from overbrim.cli import main
from overbrim.finetune.data.sources import python_documentation
from overbrim.finetune.training import Training
from tests.finetune.plain import LLAMA, held_out_losses, mean_loss, train_plainly, weights
from tests.support.training_cases import device

TEXT = "".join(each for each in python_documentation()[:6000] if each.isascii())
# GPT-2 has dropout and tied weights, which a resumed run must get right too.
GPT2 = {"model_type": "gpt2", "vocab_size": 256, "n_embd": 16, "n_layer": 1, "n_head": 2}
OPTIONS = ("--lr", 3e-3, "--seq-len", 32, "--precision", "fp32")


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "llama.json").write_text(json.dumps(LLAMA))
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2/config.json").write_text(json.dumps(GPT2))


@pytest.fixture
def finetune(command):
    def run(model, *options):
        outcome = command("finetune", model, "text.txt", *OPTIONS, *options)
        assert outcome.status == 0, outcome.err
        return outcome.out

    return run


def plain_training(steps, batch_size):
    """Return what the command should give for TEXT: the weights, and the held-out loss."""
    rows = [[(row, row)] for row in torch.tensor(list(TEXT.rstrip().encode())).split(32)]
    torch.manual_seed(0)
    with device():
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**LLAMA))
    rates = [3e-3 * min(1, (step + 1) / 10) for step in range(steps)]
    train_plainly(model, rows[:-16], batch_size, rates)
    loss = mean_loss(model, rows[-16:]).item()
    return model.cpu().state_dict(), loss


@pytest.mark.parametrize(
    "choices",
    [
        (),
        ("--state", "host", "--weights", "streamed", "--activations", "recompute"),
        ("--state", "disk", "--disk-dir", "spill", "--disk-space", "1GB"),
    ],
)
def test_from_scratch_it_equals_a_plain_loop(finetune, choices):
    out = finetune("llama.json", "--steps", 12, "--output", "[red]out :x:", *choices)
    expected, loss = plain_training(12, 2)
    assert_close(weights("[red]out :x:"), expected, atol=1e-5, rtol=0)
    before, after = held_out_losses(out)
    assert before > after == pytest.approx(loss, abs=1e-4)
    assert "Wrote the model to [red]out :x:" in out
    assert (", disk " in out) == ("disk" in choices)
    assert re.search(r"step 12/12: loss .* tokens/s, device .* host ", out)


@pytest.mark.parametrize("model", ["llama.json", "gpt2"])
def test_the_output_is_a_model_to_go_on_from_and_is_never_overwritten(finetune, command, model):
    first = finetune(model, "--steps", 3)
    tokenizer = transformers.AutoTokenizer.from_pretrained("overbrim-output")
    assert tokenizer("é a")["input_ids"] == list("é a".encode())
    assert tokenizer.decode(list("é a".encode())) == "é a"
    written = weights("overbrim-output")
    second = finetune("overbrim-output", "--steps", 3)
    assert "pretrained" in second and "no tokenizer" not in second
    assert held_out_losses(second)[0] == held_out_losses(first)[1]
    assert weights("overbrim-output-2").keys() == written.keys()
    refusal = command("finetune", model, "text.txt", "--output", "overbrim-output")
    refusal.assert_refused("not an empty folder")
    assert_close(weights("overbrim-output"), written, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_lowers_the_loss(finetune, precision):
    before, after = held_out_losses(finetune("llama.json", "--steps", 8, "--precision", precision))
    assert after < before


def test_a_resumed_run_is_bit_identical(finetune, command):
    straight = finetune("gpt2", "--steps", 7, "--output", "straight")
    finetune("gpt2", "--steps", 3, "--save-every", 2)
    resumed = finetune("gpt2", "--steps", 7, "--resume")
    assert "Resuming after step 3" in resumed
    assert_close(weights("overbrim-output"), weights("straight"), atol=0, rtol=0)
    assert held_out_losses(resumed) == held_out_losses(straight)
    again = ("finetune", "gpt2", "text.txt", *OPTIONS, "--resume")
    command(*again, "--seed", 1).assert_refused("other data", "--seed")
    command(*again, "--steps", 2).assert_refused("past --steps 2")


def run_on_rank(folder, arguments, sigterm_at=None):
    """Run the command; the last rank alone gets SIGTERM, in the middle of the given step."""
    real_loss = Training._loss

    def loss(self, tokens):
        last = dist.get_rank() == dist.get_world_size() - 1
        if last and self.model.training and self._at.step + 1 == sigterm_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return real_loss(self, tokens)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.chdir(folder)
        patch.setattr(Training, "_loss", loss)
        main([str(each) for each in ("finetune", *arguments, *OPTIONS)])
    return ended.value.code


def test_sigterm_to_one_rank_stops_all_at_one_step(ranks, tmp_path):
    def run(*options, **keywords):
        arguments = "gpt2", "text.txt", "--steps", 5, "--weights", "streamed", *options
        return ranks(2).run(run_on_rank, tmp_path, arguments, **keywords)

    assert run("--output", "straight") == [0, 0]
    assert run(sigterm_at=2) == [143, 143]
    assert sorted(os.listdir(tmp_path / "overbrim-output")) == ["checkpoint", "finetune.yaml"]
    assert run("--resume") == [0, 0]
    assert_close(
        weights(tmp_path / "overbrim-output"), weights(tmp_path / "straight"), atol=0, rtol=0
    )
    assert run("--output", "straight") == [1, 1]


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL wants a GPU for each rank")
def test_torchrun_splits_each_batch_between_the_ranks(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # Three batches are held out, so the ranks evaluate different numbers of them.
    arguments = ["llama.json", "text.txt", "--steps", 6, "--batch-size", 6, *OPTIONS]
    source = str(Path(overbrim.__file__).parents[1])
    done = subprocess.run(
        [*launcher, "-m", "overbrim", "finetune", *map(str, arguments), "--weights", "streamed"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": source, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    expected, loss = plain_training(6, 12)
    assert_close(weights(tmp_path / "overbrim-output"), expected, atol=1e-5, rtol=0)
    assert held_out_losses(done.stdout)[1] == pytest.approx(loss, abs=1e-4)
    assert done.stdout.count("Wrote the model") == 1


@pytest.mark.hub
def test_the_default_model_and_text(command):
    outcome = command("finetune", "--steps", 3, "--seq-len", 64, "--held-out", 4, "--lr", 3e-4)
    assert outcome.status == 0, outcome.err
    before, after = held_out_losses(outcome.out)
    assert after < before < 4
    assert len(transformers.AutoTokenizer.from_pretrained("overbrim-output")) == 49152


REFUSALS = [
    ("llama.json [/missing].txt", "[/missing].txt: No such file"),
    ("llama.json nothing", "has no data file"),
    ("llama.json empty.txt", "is empty"),
    ("llama.json short.txt", "too short: it has 5 tokens"),
    ("llama.json --encoding cp1252", "none was given"),
    ("./missing text.txt", "'./missing' does not exist"),
    ("missing.json text.txt", "does not exist"),
    (". text.txt", "no config.json"),
    ("text.txt", "The model comes first"),
    ("broken.json text.txt", "Cannot read the config"),
    ("vit.json text.txt", "causal language models only"),
    ("novel.json text.txt", "Cannot build a model from the config"),
    ("narrow.json text.txt", "vocab_size of 50"),
    ("foreign text.txt", "has no weights"),
    ("llama.json text.txt --seq-len 33", "32 positions"),
    ("llama.json text.txt --device-memory 24gigs", "not a size"),
    ("llama.json text.txt --host-memory -1", "not a size"),
    ("llama.json text.txt --state cloud", "Choose one of"),
    ("llama.json text.txt --device-memory 1KB", "device_memory"),
    ("llama.json text.txt --disk-dir text.txt", "Cannot make a file"),
    ("llama.json text.txt --moments int8 --precision fp16", "precision is fp16"),
    ("llama.json text.txt --lr nan", "--lr nan"),
    ("llama.json text.txt --lr 1e30", "diverged"),
    ("llama.json text.txt --output text.txt", "not an empty folder"),
    ("llama.json text.txt --output text.txt/out", "Cannot write"),
    ("llama.json text.txt --resume", "no checkpoint"),
    ("llama.json text.txt --steps 2 --epochs 1", "Give one"),
    ("llama.json text.txt --schedule steep", "constant, linear, cosine"),
    ("llama.json text.txt --weight-decay -1", "--weight-decay -1"),
    ("llama.json text.txt --encoding klingon", "--encoding klingon"),
    ("llama.json text.txt --columns a", "--columns is for records"),
    ("llama.json text.txt --subset a", "--subset is for a data set"),
    ("llama.json text.txt --split test", "is one file"),
    ("llama.json text.txt --eval-data text.txt", "both training and evaluation"),
    ("llama.json text.txt --held-out 9999", "leaves none"),
    ("llama.json text.txt --lora-rank 4", "need --lora"),
    ("llama.json text.txt --lora", "has none"),
    ("llama.json text.txt --chat-template short.txt", "never mentions messages"),
    ("llama.json text.txt --chunk-size big", "not a size"),
    ("llama.json text.txt --timeout 0", "positive number of seconds"),
    ("llama.json chat.jsonl", "chat.jsonl, line 1: a conversation needs a chat template"),
    ("llama.json long.csv", "long.csv, line 2: the record has 42 tokens"),
]


@pytest.mark.parametrize(("arguments", "message"), REFUSALS)
def test_bad_input_gets_one_paragraph_and_leaves_no_files(command, arguments, message):
    Path("foreign").mkdir()
    Path("nothing").mkdir()
    for name, content in {
        "empty.txt": "",
        "short.txt": "Hello",
        "chat.jsonl": '{"messages": [{"role": "user", "content": "Hi"}]}',
        "long.csv": "prompt,completion\na," + "b" * 40,
        "broken.json": "{",
        "vit.json": '{"model_type": "vit"}',
        "narrow.json": json.dumps(LLAMA | {"vocab_size": 50}),
        "novel.json": json.dumps(LLAMA | {"hidden_act": "novel"}),
        "foreign/config.json": json.dumps(LLAMA),
        "foreign/model.gguf": "",
    }.items():
        Path(name).write_text(content)
    before = set(os.listdir())
    command("finetune", *arguments.split()).assert_refused(message)
    assert set(os.listdir()) == before


def test_a_name_that_cannot_be_fetched(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    command("finetune", "nobody/nothing", "text.txt").assert_refused("'nobody/nothing'")


def test_without_transformers_the_command_starts_and_says_what_to_install(tmp_path):
    script = "import sys; sys.modules['transformers'] = None; import overbrim.cli as c; c.main()"
    environment = os.environ | {"PYTHONPATH": str(Path(overbrim.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, "-c", script, "finetune"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert re.fullmatch(r"Error: .*pip install.*\n", done.stderr)

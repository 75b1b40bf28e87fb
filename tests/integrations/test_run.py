"""``overbrim run``: unedited programs in real processes, against their stock runs."""

import dataclasses
import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file

import overbrim
from overbrim.cli import main
from overbrim.integrations.backends import launch_variables
from overbrim.integrations.backends.deepspeed import DeepSpeedConfig
from overbrim.integrations.run.patches import BY_MODULE
from overbrim.integrations.run.startup.sitecustomize import WATCHED
from overbrim.platform import run_flags
from tests.integrations.test_trainer import launched
from tests.support.releases import is_before
from tests.support.training import on_ranks

PROGRAMS = Path(__file__).parent / "programs"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
# What each program must have prepared, in order. Two of them start twice, to resume.
MANAGED = {
    "accelerate": ["trained", "frozen"] * 2,
    "trainer": ["trained", "frozen"] * 2,
    "sft": ["trained"],
    "dpo": ["trained", "frozen"],
    "grpo": ["trained", "frozen", "frozen"],
    "grpo_continuous": ["trained", "frozen"],
    "rloo": ["trained", "frozen", "frozen"],
    "distillation": ["trained", "frozen"],
}
if is_before("transformers", "5.8"):  # TRL refuses continuous batching there.
    del MANAGED["grpo_continuous"]
ON_POLICY = [name for name in MANAGED if name.startswith(("grpo", "rloo", "distillation"))]
END_TOKENS = list(range(2, 10))  # So many that a random model's completions end early.
LAUNCHERS = {
    1: ["accelerate", "launch", "--num_processes", "1"],
    2: ["torchrun", "--nproc-per-node", "2", "--local-addr", "127.0.0.1", "--standalone"],
}


def handed_over(*arguments):
    """Return the command and the environment that ``overbrim run`` replaces itself with."""
    with mock.patch("os.execvpe") as execute, pytest.raises(SystemExit, match="0"):
        main(["run", *map(str, arguments)])
    return execute.call_args.args[1:]


def run(*arguments, status=0):
    command, environment = handed_over(*arguments)
    environment |= OFFLINE | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(32)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")
    shape = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = hf.LlamaConfig(**shape, num_attention_heads=2, num_labels=1, pad_token_id=0)
    kinds = dict.fromkeys(("policy", "teacher"), hf.LlamaForCausalLM)
    torch.manual_seed(0)
    for name, kind in (kinds | {"reward": hf.LlamaForSequenceClassification}).items():
        kind(config).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    hf.GenerationConfig(eos_token_id=END_TOKENS, pad_token_id=0).save_pretrained(folder / "policy")
    return folder


def _stock(*arguments):
    argv = ["unedited.py", *map(str, arguments)]
    with mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ, OFFLINE | {"CI": "1"}):
        runpy.run_path(str(PROGRAMS / "unedited.py"), run_name="__main__")


def samples(folder, count):
    """Return the prompts and completions of each call that sampled, for each rank."""
    return [json.loads((folder / f"samples-{rank}.json").read_text()) for rank in range(count)]


def assert_uneven(by_rank, name):
    """Lengths differ within a call, and the ranks' calls take different numbers of forwards."""
    for key in "prompts", "completions":
        lengths = [[[*map(len, call[key])] for call in calls] for calls in by_rank]
        assert all(any(len(set(call)) > 1 for call in calls) for calls in lengths), (name, key)
        longest = {tuple(map(max, calls)) for calls in lengths}
        assert len(longest) == len(by_rank), (name, key)
    for calls in by_rank:
        assert any(all(row[-1] in END_TOKENS for row in call["completions"]) for call in calls)


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.any_device), 2])
def test_unedited_programs_end_as_their_stock_runs(ranks, models, tmp_path, count):
    on_ranks(ranks, count, launched, _stock, models, tmp_path / "stock", *MANAGED)
    flags = "--state", "host", "--weights", "streamed", "--chunk-size", "8KiB", "--timeout", 120
    # In the same launch, those that sample run again on the default plan, with resident weights.
    again = [f"resident/{name}" for name in ON_POLICY]
    names = *MANAGED, f"{run_flags.FLAGS}={json.dumps({'timeout': 120})}", *again
    done = run(
        *flags, *LAUNCHERS[count], PROGRAMS / "unedited.py", models, tmp_path / "ours", *names
    )

    said = re.findall(r"overbrim: (.*)", done.stderr)
    plans = [
        re.search(r"(trained|frozen).* (\d+)% of the weights streamed$", line) for line in said
    ]
    assert [plan and plan.groups() for plan in plans] == [
        *((role, "100") for name in MANAGED for role in MANAGED[name]),
        *((role, "0") for name in ON_POLICY for role in MANAGED[name]),
    ], said
    start = load_file(models / "policy/model.safetensors")
    for name in *MANAGED, *again:
        folders = tmp_path / "ours" / name, tmp_path / "stock" / Path(name).name
        if Path(name).name in ON_POLICY:
            ours, stock = (samples(folder, count) for folder in folders)
            assert ours == stock, name
            assert_uneven(stock, name)
        ours, stock = (load_file(folder / "model.safetensors") for folder in folders)
        torch.testing.assert_close(ours, stock, rtol=0, atol=5e-5)
        assert max((stock[key] - start[key]).abs().max() for key in start) > 2e-3, name
    ours, stock = ({*os.listdir(tmp_path / s / "accelerate/state")} for s in ("ours", "stock"))
    assert ours == stock | {"overbrim"}


def test_direct_sharding_is_refused_and_other_models_load_as_stock(models):
    done = run("--state", "host", "python", PROGRAMS / "beside_accelerate.py", models / "policy")
    assert done.stderr.count("LlamaForCausalLM is used without") == 2
    assert done.stderr.count("prepared nothing") == 1


def test_what_frameworks_do_works_under_deepspeeds_launcher(models, tmp_path):
    flags = "--state", "host", "--weights", "streamed"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = "sh", "-c", f'deepspeed --master_port {port} "$@"', "sh"
    done = run(*flags, *launcher, PROGRAMS / "as_frameworks.py", models / "policy", tmp_path)
    assert "translated the DeepSpeed config: micro-batches of 2, 2 to a step" in done.stderr
    assert done.stderr.count("100% of the weights streamed") == 5
    assert "prepared nothing" not in done.stderr


def test_accelerate_launch_hands_its_config_down(tmp_path):
    from accelerate.commands import launch

    def launched_with(kind, section):
        fields = {"compute_environment": "LOCAL_MACHINE", "distributed_type": kind.upper()}
        fields |= {"num_processes": 2, f"{kind}_config": section}
        (file := tmp_path / "config.json").write_text(json.dumps(fields))
        given = launch.launch_command_parser().parse_args(["--config_file", str(file), "a.py"])
        started = mock.Mock()
        with (
            mock.patch.dict(os.environ),
            mock.patch.multiple(launch, multi_gpu_launcher=started, deepspeed_launcher=None),
        ):
            BY_MODULE["accelerate.commands.launch"](launch)
            launch.launch_command(given)
            assert started.call_args.args[0].num_processes == 2
            return launch_variables.plugins()[0]

    section = {"zero_stage": 3, "gradient_clipping": 0.5, "offload_optimizer_device": "nvme"}
    plugin = launched_with("deepspeed", section | {"offload_optimizer_nvme_path": "/fast"})
    config = DeepSpeedConfig(plugin.deepspeed_config)
    assert config.get("gradient_clipping") == 0.5
    assert config.translate("no").settings == {"disk_dir": "/fast"}
    assert launched_with("fsdp", {"fsdp_version": 2, "fsdp_offload_params": True}) is None
    for kind in ("deepspeed", "fsdp"):
        with pytest.raises(overbrim.InvalidInput, match=r"know \w*misspelt"):
            launched_with(kind, {"misspelt": 1})


def test_arguments_status_and_another_sitecustomize_get_through(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('their sitecustomize')\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    program = "import sys; print(sys.argv[1:], 'torch' in sys.modules); sys.exit(7)"
    done = run("--state", "host", "python", "-c", program, "--state", "--help", status=7)
    assert done.stdout == "their sitecustomize\n['--state', '--help'] False\n"
    assert "prepared nothing" in done.stderr


def test_every_field_of_config_is_a_flag(capsys, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    fields = {field.name.replace("_", "-") for field in dataclasses.fields(overbrim.Config)}
    assert fields - set(re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.M)) == {"mesh"}

    monkeypatch.chdir(tmp_path)
    flags = "--ignore", "a", "--ignore", "b", "--disk-dir", "spill", "--host-memory", "1GiB"
    given = json.loads(handed_over(*flags, "python")[1]["OVERBRIM_RUN"])
    assert given == {"ignore": ["a", "b"], "disk_dir": f"{tmp_path}/spill", "host_memory": "1GiB"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--state", "gpu", "python"], "auto, device, host, disk"),
        (["--state", "disk", "python"], "needs disk_dir"),
        (["--device-memory", "lots", "python"], "is not a size"),
        (["./no-such-program"], "overbrim run python train.py"),
    ],
)
def test_bad_input_is_explained(capsys, arguments, words):
    with pytest.raises(SystemExit, match="1"):
        main(["run", *arguments])
    assert words in capsys.readouterr().err


def test_every_patch_is_watched_for_and_none_is_made_by_importing():
    import accelerate

    assert set(WATCHED) == set(BY_MODULE)
    assert "__new__" not in vars(hf.Trainer) | vars(accelerate.Accelerator)
    assert hf.PreTrainedModel._load_pretrained_model.__module__ == "transformers.modeling_utils"

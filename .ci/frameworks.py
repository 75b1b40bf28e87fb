"""Run LLaMA-Factory, axolotl and ms-swift under ``overbrim run``, beside their stock runs.

    python .ci/frameworks.py FOLDER [--only NAME ...] [--cases CASE ...] [--bf16]

Each framework is installed from PyPI into FOLDER/NAME, with its own pins and this checkout beside
it, unless that environment exists. It then trains a small model through its own command. The stock
run leaves out the line that names DeepSpeed or FSDP. This needs only the standard library.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
STEPS, SAVED = 4, 2
QUIET = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "OMP_NUM_THREADS"), "1"),
    **dict.fromkeys(("AXOLOTL_DO_NOT_TRACK", "DO_NOT_TRACK", "USE_HF"), "1"),
    "WANDB_MODE": "disabled",
}
ZERO_3 = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "hysteresis": 2},
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu", "pin_memory": True},
        "offload_param": {"device": "cpu", "pin_memory": True},
        "overlap_comm": False,
        "reduce_bucket_size": "auto",
        "stage3_max_live_parameters": 1e9,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
MAKE_MODEL = """
import sys, tokenizers, torch, transformers
alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
vocab = {token: number for number, token in enumerate(alphabet + special)}
tokenizer = transformers.Qwen2Tokenizer(
    vocab=vocab, merges=[], eos_token=special[2], pad_token=special[0], extra_special_tokens=special
)
tokenizer.save_pretrained(sys.argv[1])
torch.manual_seed(0)
config = transformers.Qwen2Config(
    vocab_size=320, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
    num_attention_heads=2, num_key_value_heads=2, initializer_range=0.1,
    eos_token_id=vocab[special[2]],
)
transformers.Qwen2ForCausalLM(config).save_pretrained(sys.argv[1])
"""
# Without this plugin, axolotl starts each run from other adapters.
SEEDING = """
import torch, axolotl.integrations.base
class Seeding(axolotl.integrations.base.BasePlugin):
    def pre_lora_load(self, cfg, model):
        torch.manual_seed(0)
"""
# Prints how far the two outputs are apart, as a share of how far the stock run moved the weights.
COMPARE_OUTPUTS = """
import os, sys, torch, transformers
def weights(folder):
    if not os.path.exists(f"{folder}/adapter_config.json"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    else:
        import peft
        base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
        model = peft.PeftModel.from_pretrained(base, folder).merge_and_unload()
    return torch.nn.utils.parameters_to_vector(model.parameters())
start, ours, stock = map(weights, sys.argv[1:])
print("apart", ((ours - stock).norm() / (stock - start).norm()).item())
"""


def trainer_options(out, bf16, on_cpu):
    return {
        "output_dir": str(out),
        "max_steps": STEPS,
        "save_steps": SAVED,
        "logging_steps": 1,
        "learning_rate": 1e-3,
        "gradient_accumulation_steps": 2,
        "bf16": bf16,
        "fp16": False,
        "seed": 0,
    } | ({"use_cpu": True} if on_cpu else {})


def zero_3(work):
    return {"deepspeed": str(work / "zero3.json")}


def llamafactory(case, work, common):
    config = common | {
        "model_name_or_path": str(work / "model"),
        "stage": "dpo" if case == "dpo" else "sft",
        "do_train": True,
        "finetuning_type": "full",
        "dataset_dir": str(work),
        "dataset": "pairs" if case == "dpo" else "answers",
        "template": "chatml",
        "per_device_train_batch_size": 2,
        "report_to": "none",
    }
    if case == "qlora":
        config |= {"finetuning_type": "lora", "lora_target": "all", "quantization_bit": 4}
    sharding = {"fsdp": "full_shard auto_wrap offload"} if case == "fsdp" else zero_3(work)
    return ["llamafactory-cli", "train"], config, sharding


def axolotl(case, work, common):
    pairs = {"path": str(work / "pairs.jsonl"), "type": "chatml.prompt_pairs"}
    answers = {"path": str(work / "answers.jsonl"), "type": "alpaca"}
    config = {key: value for key, value in common.items() if key != "use_cpu"} | {
        "base_model": str(work / "model"),
        "datasets": [pairs if case == "dpo" else answers],
        "dataset_prepared_path": str(work / "prepared" / case),
        "dataset_num_proc": 1,
        "sequence_len": 512,
        "micro_batch_size": 2,
        "optimizer": "adamw_torch",
        "warmup_steps": 0,
        "val_set_size": 0,
    }
    if case == "dpo":
        config["rl"] = "dpo"
    if case == "qlora":
        lora = {"lora_r": 8, "lora_alpha": 16, "lora_dropout": 0.0, "lora_target_linear": True}
        config |= {"adapter": "qlora", "load_in_4bit": True, **lora}
        config["plugins"] = ["seeding.Seeding"]
        if common.get("use_cpu"):  # Its own LoRA kernels, which are on by default, need a GPU.
            config |= {f"lora_{part}_kernel": False for part in ("mlp", "qkv", "o", "embedding")}
    if case in ("full", "resume"):
        config |= {"sample_packing": True, "attn_implementation": "sdpa"}
    fsdp = {"offload_params": True, "cpu_ram_efficient_loading": True}
    fsdp |= {"state_dict_type": "FULL_STATE_DICT", "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    sharding = {"fsdp_version": 2, "fsdp_config": fsdp} if case == "fsdp" else zero_3(work)
    return ["axolotl", "train"], config, sharding


def ms_swift(case, work, common):
    config = common | {
        "model": str(work / "model"),
        "model_type": "qwen2",
        "template": "chatml",
        "tuner_type": "full",
        "torch_dtype": "bfloat16" if common["bf16"] else "float32",
        "dataset": str(work / ("rejections.jsonl" if case == "dpo" else "answers.jsonl")),
        "per_device_train_batch_size": 2,
        "dataloader_num_workers": 0,
        "add_version": False,
        "check_model": False,
        "report_to": "none",
    }
    if case == "dpo":
        config["rlhf_type"] = "dpo"
    if case == "qlora":
        config |= {"tuner_type": "lora", "quant_method": "bnb", "quant_bits": 4}
    sharding = {"fsdp": "fsdp2"} if case == "fsdp" else {"deepspeed": "zero3"}
    return ["swift", "rlhf" if case == "dpo" else "sft"], config, sharding


FRAMEWORKS = {
    "llamafactory": ("llamafactory==0.9.5", llamafactory),
    "axolotl": ("axolotl==0.19.0", axolotl),
    "ms-swift": ("ms-swift==4.6.0", ms_swift),
}
CASES = ("full", "resume", "qlora", "dpo", "fsdp")


def install(venv, requirement):
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        torch = "torch==2.11.0", "torchaudio==2.11.0"  # A newer torchaudio fails beside it.
        packages = requirement, "bitsandbytes", *torch, "-e", f"{ROOT}[transformers]"
        pip = venv / "bin/python", "-m", "pip", "install", "-q"
        subprocess.run([*pip, "uv"], check=True)
        uv = venv / "bin/uv", "pip", "install", "-q", "--python", venv / "bin/python"
        subprocess.run([*uv, *packages], check=True)


def write_data(work):
    sums = [(f"What is {a} plus {b}?", a + b) for a in range(0, 120, 17) for b in (2, 30, 400, 5)]
    files = {
        "answers": [{"instruction": q, "input": "", "output": f"It is {n}."} for q, n in sums],
        "pairs": [{"prompt": q, "chosen": f"It is {n}.", "rejected": "No idea."} for q, n in sums],
        "rejections": [
            {"query": q, "response": f"It is {n}.", "rejected_response": "No idea."}
            for q, n in sums
        ],
    }
    for name, rows in files.items():
        (work / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    columns = {"prompt": "prompt", "chosen": "chosen", "rejected": "rejected"}
    index = {
        "answers": {"file_name": "answers.jsonl"},
        "pairs": {"file_name": "pairs.jsonl", "ranking": True, "columns": columns},
    }
    (work / "dataset_info.json").write_text(json.dumps(index))
    (work / "seeding.py").write_text(SEEDING)
    (work / "zero3.json").write_text(json.dumps(ZERO_3))


class Runs:
    """The runs of one framework, in its environment."""

    def __init__(self, folder, name, bf16):
        requirement, self.configure = FRAMEWORKS[name]
        install(venv := folder / name, requirement)
        self.name, self.bf16, self.work = name, bf16, folder / "runs" / f"{name}{'-bf16' * bf16}"
        path = os.pathsep.join([str(venv / "bin"), os.environ["PATH"]])
        self.environment = os.environ | QUIET | {"PATH": path}
        self.work.mkdir(parents=True, exist_ok=True)
        write_data(self.work)
        program = f"{MAKE_MODEL}print(torch.cuda.is_available())"
        self.on_cpu = "True" not in self.call("model", "python", "-c", program, self.work / "model")

    def call(self, log, *command):
        with open(path := self.work / f"{log}.log", "w") as file:
            options = {"env": self.environment, "cwd": self.work, "stdout": file, "stderr": file}
            if subprocess.run(command, **options).returncode:
                raise RuntimeError(f"{command[0]} failed: see {path}")
        return path.read_text()

    def train(self, case, side):
        """Return the losses of one run, and the folder of its result."""
        shutil.rmtree(out := self.work / f"{case}-{side}", ignore_errors=True)
        common = trainer_options(out, self.bf16, self.on_cpu)
        command, config, sharding = self.configure(case, self.work, common)
        if side == "ours":
            command = ["overbrim", "run", *command]
            config |= sharding if case != "qlora" else {}
        if case == "resume":
            config["resume_from_checkpoint"] = str(self.work / f"full-{side}/checkpoint-{SAVED}")
        (file := self.work / f"{case}-{side}.yaml").write_text(as_yaml(config))
        log = self.call(f"{case}-{side}", *command, file)
        if side == "ours" and "trained by" not in log:
            raise RuntimeError("Overbrim prepared no model for training")
        if case == "resume" and (out / f"checkpoint-{SAVED}").exists():
            raise RuntimeError(f"the {side} run started anew")
        last = out / f"checkpoint-{STEPS}"
        history = json.loads((last / "trainer_state.json").read_text())["log_history"]
        has_result = any(out.glob("*.safetensors"))  # ms-swift's result is its last checkpoint.
        return [entry["loss"] for entry in history if "loss" in entry], out if has_result else last

    def check(self, case):
        (stock, theirs), (ours, own) = self.train(case, "stock"), self.train(case, "ours")
        program = "python", "-c", COMPARE_OUTPUTS, self.work / "model", own, theirs
        apart = float(self.call(f"{case}-outputs", *program).rpartition("apart")[2].split()[0])
        worst = max(abs(a - b) / b for a, b in zip(ours, stock, strict=True))
        print(f"{self.name} {case}: losses {ours}, stock {stock}")
        print(f"  they differ by {worst:.1e}, and the updates by {apart:.1e}", flush=True)
        # Adam's first updates are near the gradient's sign, which bf16's rounding can flip.
        is_close = worst < 2e-2 if self.bf16 else worst < 1e-4 and apart < 1e-2
        return len(ours) == STEPS and is_close


def as_yaml(config):
    return "".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=CASES, help="resume needs full"
    )
    parser.add_argument("--bf16", action="store_true")
    given, failed = parser.parse_args(), []
    for name in given.only:
        runs = Runs(given.folder.resolve(), name, given.bf16)
        for case in given.cases:
            try:
                passed = runs.check(case)
            except RuntimeError as error:
                passed = print(f"{name} {case}: {error}", flush=True)
            failed += [] if passed else [f"{name} {case}"]
    sys.exit(f"Failed: {', '.join(failed)}" if failed else None)


if __name__ == "__main__":
    main()

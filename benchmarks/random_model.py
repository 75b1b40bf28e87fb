"""Write a bench workload's Llama with random weights, and a tokenizer whose words are w0, w1, ...

python benchmarks/random_model.py overflow FOLDER
"""

import argparse
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import overbrim
from overbrim.bench.contenders import stock_llama
from overbrim.bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()

    workload = WORKLOADS[options.workload]
    torch.manual_seed(0)
    with overbrim.lazy_init(), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = stock_llama(workload, torch.bfloat16)
    overbrim.export(options.folder, overbrim.prepare(model)[0])
    vocabulary = {f"w{number}": number for number in range(workload.shape.vocabulary)}
    words = Tokenizer(models.WordLevel(vocabulary, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w0")
    tokenizer.save_pretrained(options.folder)


if __name__ == "__main__":
    main()

"""Write a bench workload's model with random weights, and a tokenizer whose words are w0, w1, ...

python benchmarks/random_model.py overflow FOLDER
"""

import argparse
from pathlib import Path

import torch

import overbrim
from overbrim.bench.models import stock_model, word_tokenizer
from overbrim.bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()

    workload = WORKLOADS[options.workload]
    torch.manual_seed(0)
    with overbrim.lazy_init(), torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = stock_model(workload, torch.bfloat16)
    overbrim.export(options.folder, overbrim.prepare(model)[0])
    word_tokenizer(workload.shape.vocabulary).save_pretrained(options.folder)


if __name__ == "__main__":
    main()

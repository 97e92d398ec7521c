"""Time whole runs of Split MNIST at batch 10, beside plain PyTorch loops that do the same."""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import flad
from flad.runner.commands.printing import print_table
from flad.utils.data import DATASETS

PRESET = Path(__file__).parent.parent / "exps" / "scenarios" / "split_mnist_er.json"
BATCH, PER_CLASS, ROUNDS = 10, 1000, 3


def plain(data_dir: Path, buffer_size: int) -> float:
    """Return the seconds of a step, with all images at hand as floats and no data loader."""
    pixels, labels = DATASETS["mnist"].model_validate({}).load(data_dir, "train")
    images, targets = torch.tensor(pixels).flatten(1) / 255, torch.tensor(labels).long()
    layers = nn.Linear(784, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 10)
    network, kept = nn.Sequential(*layers), list[int]()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    batches = torch.randperm(len(images))[: 10 * PER_CLASS].split(BATCH)
    started = time.process_time()
    for step, rows in enumerate(batches):
        joined = torch.cat([rows, torch.tensor(random.sample(kept, BATCH))]) if kept else rows
        optimizer.zero_grad()
        F.cross_entropy(network(images[joined]), targets[joined]).backward()
        optimizer.step()
        for number, row in enumerate(rows.tolist() if buffer_size else (), step * BATCH):
            slot = number if number < buffer_size else random.randrange(number + 1)
            kept[slot : slot + 1] = [row] if slot < buffer_size else []
    return (time.process_time() - started) / len(batches)


def ours(data_dir: Path, keys: dict[str, object]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        keys = keys | {"train_per_class": PER_CLASS, "threads": 1, "device": "cpu"}
        phases = flad.run(PRESET, keys, output=folder, data_dir=data_dir, quiet=True)["phases"]
    return float(sum(p["processor_seconds"] for p in phases) / sum(p["steps"] for p in phases))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    data_dir = parser.parse_args().data_dir
    torch.set_num_threads(1)
    rows: list[list[object]] = [["step, ms", "ours", "plain", "ours over plain"]]
    for title, size in (("Fine-tuning", 0), ("ER, 500", 500)):
        pairs = [
            (ours(data_dir, {"buffer_size": size}), plain(data_dir, size)) for _ in range(ROUNDS)
        ]
        mine, theirs = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
        rows.append([title, mine, theirs, mine / theirs])
    print_table(rows)


if __name__ == "__main__":
    main()

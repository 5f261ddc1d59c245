"""Train a small convolutional network on handwritten digits, with DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/digits.py [--backend gloo]

The data is the 1,797 images of "Optical Recognition of Handwritten Digits" that come with
scikit-learn. E. Alpaydin and C. Kaynak collected them in 1998, for the UCI Machine Learning
Repository.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

BATCH = 60  # over all ranks
TRAINING = 1500  # images; the rest are for the test


def network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 64, 256),
        nn.ReLU(),
        nn.Linear(256, 10),
    )


def train_epoch(model, optimizer, images, labels, times):
    """Returns the mean loss. Every rank draws the same batches, and takes its share of each."""
    rank, size = dist.get_rank(), dist.get_world_size()
    total = torch.zeros((), dtype=torch.float64)
    for batch in torch.randperm(TRAINING).split(BATCH):
        mine = batch[rank::size]
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[mine]), labels[mine], reduction="sum")
        (loss * size / BATCH).backward()
        optimizer.step()
        times.append(time.perf_counter() - start)
        total += loss.detach()
    dist.all_reduce(total)
    return total.item() / TRAINING


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="weft")
    parser.add_argument("--epochs", type=int, default=8, choices=range(1, 1000), metavar="N")
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    report = print if dist.get_rank() == 0 else lambda _: None
    torch.manual_seed(1)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)

    times = []
    for epoch in range(1, options.epochs + 1):
        report(f"epoch {epoch}: loss {train_epoch(model, optimizer, images, labels, times)!r}")
    right = model.module(images[TRAINING:]).argmax(1) == labels[TRAINING:]
    report(f"accuracy: {right.float().mean():.3f} on {len(right)} images that it has not seen")
    report(f"median step: {statistics.median(times) * 1e3:.2f} ms on {options.backend}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Plain PyTorch and timm, at their best usual settings. Prints samples per second.

It imports nothing of the zoo's, so that it also runs in an environment of its own.
"""

import math
import multiprocessing
import os
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.timing import calls_per_second


class _Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.first = nn.Sequential(*_norm_and_relu(channels))
        self.branch = nn.Sequential(
            nn.Conv2d(channels, width, 1, bias=False),
            *_norm_and_relu(width),
            nn.Conv2d(width, width, 3, stride, 1, bias=False),
            *_norm_and_relu(width),
            nn.Conv2d(width, 4 * width, 1, bias=False),
        )
        self.projection = (
            nn.Conv2d(channels, 4 * width, 1, stride, bias=False) if channels != 4 * width else None
        )

    def forward(self, x: Tensor) -> Tensor:
        active = self.first(x)
        return self.branch(active) + (self.projection(active) if self.projection else x)


def _norm_and_relu(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def _resnet50_v2() -> nn.Module:
    layers = [
        nn.BatchNorm2d(3, affine=False),
        nn.Conv2d(3, 64, 7, 2, 3, bias=False),
        *_norm_and_relu(64),
        nn.MaxPool2d(3, 2, 1),
    ]
    channels = 64
    for width, count in zip((64, 128, 256, 512), (3, 4, 6, 3), strict=True):
        for unit in range(count):
            layers.append(_Bottleneck(channels, width, 2 if width > 64 and not unit else 1))
            channels = 4 * width
    return nn.Sequential(
        *layers, *_norm_and_relu(2048), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)
    )


def _speed(
    net: Any, batches: Iterable[Any], device: str = "cpu", precision: str = "float32", warm_up: int = 1
) -> float:
    """It keeps the loss and the accuracy, as any training script does."""
    net = net.to(device, memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(net.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    scaler = torch.GradScaler(device, enabled=precision == "float16")
    totals, samples, start = torch.zeros(2, device=device), 0, 0.0
    for step, (images, labels) in enumerate(batches, 1):
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast(device, getattr(torch, precision), enabled=precision != "float32"):
            logits = net(images.contiguous(memory_format=torch.channels_last) if images.ndim == 4 else images)
            loss = nn.functional.cross_entropy(logits, labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        totals[0] += loss.detach()
        totals[1] += (logits.argmax(1) == labels).sum()
        samples += len(labels)
        if step == warm_up:
            totals.tolist()  # Waits for the device.
            samples, start = 0, time.perf_counter()
    totals.tolist()
    return samples / (time.perf_counter() - start)


def mlp(arrays: str, epochs: str) -> float:
    """Epochs after the first, from float32 arrays in memory, without a DataLoader."""
    data = np.load(arrays)
    images, labels = torch.tensor(data["images"]) / 255, torch.tensor(data["labels"]).long()
    net = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))
    orders = (rows for _ in range(int(epochs)) for rows in torch.randperm(len(labels)).split(64))
    batches = ((images[rows], labels[rows]) for rows in orders)
    return _speed(net, batches, warm_up=math.ceil(len(labels) / 64))


def _network(name: str) -> Any:
    if name == "plain":
        return _resnet50_v2()
    import timm
    import torchvision

    if name == "shufflenet_v2":
        return torchvision.models.shufflenet_v2_x1_0()
    return timm.create_model({"resnet50_v2": "resnetv2_50"}.get(name, name))


def train(name: str, batch_size: str, steps: str, precision: str = "float32") -> float:
    """On one batch in memory: this side pays nothing for loading."""
    batch = torch.randn(int(batch_size), 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return _speed(_network(name), [(batch, torch.arange(len(batch)))] * int(steps), precision=precision)


def inference(name: str, batch_size: str) -> float:
    """The faster of the two memory formats."""
    batch, net = torch.randn(int(batch_size), 3, 224, 224), _network(name).eval()
    with torch.inference_mode():
        return len(batch) * max(
            calls_per_second(partial(net.to(memory_format=layout), batch.contiguous(memory_format=layout)))
            for layout in (torch.contiguous_format, torch.channels_last)
        )


def loader(folder: str, batch_size: str) -> float:
    """Time a DataLoader that gives uint8 crops. Its workers' start is not timed."""
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    images = datasets.ImageFolder(Path(folder), transforms.Compose(steps))
    batches = iter(torch.utils.data.DataLoader(images, int(batch_size), shuffle=True, num_workers=_workers()))
    start = time.perf_counter()
    return sum(len(labels) for _, labels in batches) / (time.perf_counter() - start)


def timm_from_jpegs(
    folder: str, batch_size: str, warm_up: str, device: str, precision: str, mode: str
) -> float:
    """Train as timm's script does with --amp --channels-last --pin-mem, on crops and mirrors alone."""
    from timm.data import create_dataset, create_loader  # type: ignore[attr-defined]

    torch.backends.cudnn.benchmark = True
    batches = create_loader(
        create_dataset("", folder, is_training=True),
        (3, 224, 224),
        int(batch_size),
        is_training=True,
        color_jitter=0,
        num_workers=_workers(),
        pin_memory=device == "cuda",
        device=torch.device(device),
    )
    net = _network("resnet50_v2")
    return _speed(torch.compile(net) if mode == "compiled" else net, batches, device, precision, int(warm_up))


def _workers() -> int:
    return min(len(os.sched_getaffinity(0)), 32)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # It starts fastest, and is the default before Python 3.14.
    print(globals()[sys.argv[1]](*sys.argv[2:]))

"""Whole training scripts as a timm user would write them. Each prints its last validation top-1.

They import nothing of the zoo's. Both are channels-last, with a fused optimizer, and validate in every epoch.
"""

import gzip
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from timm.layers.conv_bn_act import ConvNormAct
from timm.optim import param_groups_weight_decay  # type: ignore[attr-defined]
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

Batches = Iterable[tuple[Tensor, Tensor]]


def fashion(folder: str, epochs: str, precision: str, recipe: str) -> float:
    """Train convnet9 at half width, from tensors in memory.

    The recipe "sgd" is that of experiment=fashion_mnist, and "adamw" is fashion_mnist_quick's at one size.
    """
    is_sgd = recipe == "sgd"
    (images, labels), (test_images, test_labels) = (_idx(Path(folder), part) for part in ("train", "t10k"))
    widths = [1, *(width for width in (32, 64, 128) for _ in range(3))]
    layers = [ConvNormAct(widths[n], widths[n + 1], 3, stride=2 if n % 3 == 2 else 1) for n in range(9)]
    net = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))

    def training() -> Iterator[tuple[Tensor, Tensor]]:
        for rows in torch.randperm(len(labels)).split(128):
            is_mirrored = torch.rand(len(rows), 1, 1, 1) < (0.5 if is_sgd else 0)
            yield torch.where(is_mirrored, images[rows].flip(3), images[rows]), labels[rows]

    optimizer: torch.optim.Optimizer
    if is_sgd:
        optimizer = torch.optim.SGD(param_groups_weight_decay(net, 5e-4), 0.1, 0.9, nesterov=True, fused=True)
    else:
        optimizer = torch.optim.AdamW(param_groups_weight_decay(net, 0.1), 0.005, fused=True)
    smoothing, warmup = (0.1, 1.0) if is_sgd else (0.2, 0.3)
    validation = list(zip(test_images.split(128), test_labels.split(128), strict=True))
    steps = len(labels.split(128))
    return _fit(net, optimizer, training, steps, validation, int(epochs), precision, smoothing, warmup)


def finetune(name: str, folder: str, epochs: str, precision: str, learning: str) -> float:
    """Fine-tune "all" layers or the "head", as recipe=finetune_adam does."""
    net: Any = timm.create_model(name, pretrained=True, num_classes=len(ImageFolder(f"{folder}/val").classes))
    config = resolve_data_config({}, model=net)
    augment = create_transform(**config, is_training=True, color_jitter=0)
    training = DataLoader(ImageFolder(f"{folder}/train", augment), 32, shuffle=True)
    validation = DataLoader(ImageFolder(f"{folder}/val", create_transform(**config)), 32)
    head = list(net.get_classifier().parameters())
    backbone = [one for one in net.parameters() if all(one is not other for other in head)]
    for weight in backbone:
        weight.requires_grad = learning == "all"
    groups: list[dict[str, Any]] = [{"params": backbone}, {"params": head, "lr": 9e-3}]
    optimizer = torch.optim.Adam(groups, 3e-4, fused=True)
    return _fit(net, optimizer, lambda: training, len(training), validation, int(epochs), precision)


def _fit(
    net: Any,
    optimizer: torch.optim.Optimizer,
    training: Callable[[], Batches],
    steps: int,
    validation: Batches,
    epochs: int,
    precision: str,
    smoothing: float = 0,
    warmup: float = 1,
) -> float:
    """Warm up for ``warmup`` epochs of ``steps`` each, and then lower the rate in a straight line."""
    net.to(memory_format=torch.channels_last)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / steps / warmup, (epochs - step / steps) / (epochs - warmup))
    )

    def logits_of(images: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=precision == "bfloat16"):
            return net(images.contiguous(memory_format=torch.channels_last)).float()

    for _ in range(epochs):
        net.train(all(one.requires_grad for one in net.parameters()))  # A frozen BatchNorm stays as it is.
        for images, labels in training():
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits_of(images), labels, label_smoothing=smoothing).backward()
            optimizer.step()
            schedule.step()
        net.eval()
        with torch.inference_mode():
            hits = torch.cat([logits_of(images).argmax(1) == labels for images, labels in validation])
    return float(hits.float().mean())


def _idx(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = read("images-idx3", 16).reshape(-1, 1, 28, 28) / 255
    return (images - 0.286) / 0.353, read("labels-idx1", 8).long()


if __name__ == "__main__":
    script, seed, *arguments = sys.argv[1:]
    torch.manual_seed(int(seed))
    print(globals()[script](*arguments))

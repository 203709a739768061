"""A plain timm fine-tuning script, to compare accuracy with: ``MODEL FOLDER EPOCHS RATE [SIZE]``.

The folder has train/ and val/, and the variable SEED gives the seed. It imports nothing of the zoo's.
"""

import os
import sys

import timm
import torch
from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from timm.optim import create_optimizer_v2  # type: ignore[attr-defined]
from timm.scheduler.cosine_lr import CosineLRScheduler
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


def finetune(name: str, folder: str, epochs: int, rate: float, size: int | None) -> float:
    """Train with AdamW and a cosine after one epoch of warm-up, and give the last validation top-1."""
    torch.manual_seed(int(os.environ.get("SEED", 0)))
    classes = len(ImageFolder(f"{folder}/train").classes)
    of_size = {"img_size": size} if size and name.startswith("vit_") else {}
    model = timm.create_model(name, pretrained=True, num_classes=classes, **of_size)  # type: ignore[arg-type]
    config = resolve_data_config({"img_size": size}, model=model)
    training = ImageFolder(f"{folder}/train", create_transform(**config, is_training=True))
    validation = ImageFolder(f"{folder}/val", create_transform(**config))
    batches = DataLoader(training, 32, shuffle=True)
    optimizer = create_optimizer_v2(model, "adamw", rate, weight_decay=0.05)
    schedule = CosineLRScheduler(optimizer, epochs * len(batches), warmup_t=len(batches), t_in_epochs=False)
    for step, (images, labels) in enumerate(batch for _ in range(epochs) for batch in batches):
        schedule.step_update(step + 1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        hits = [model(images).argmax(1) == labels for images, labels in DataLoader(validation, 32)]
    return float(torch.cat(hits).float().mean())


if __name__ == "__main__":
    name, folder, epochs, rate, *size = sys.argv[1:]
    print(f"{finetune(name, folder, int(epochs), float(rate), int(size[0]) if size else None):.1%}")

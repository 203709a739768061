"""What a user of fastai, or of timm and scikit-learn, would write. It imports nothing of the zoo's.

Run it as ``PEER SET TIMM_NAME WEIGHTS_FILE SEED [EPOCHS]``. Its last line is the time at which training
ended, and the accuracy on ``SET/test``.
"""

import multiprocessing
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

# As in configs/data/folder.yaml
_VAL_FRACTION = 0.1


def fastai(folder: Path, name: str, weights: str, seed: int, epochs: int) -> tuple[float, float]:
    """Fine-tune as fastai's tutorial on computer vision does."""
    from fastai.vision import all as vision

    # With the default of Python 3.14, the loaders' workers would import PyTorch again in each epoch.
    multiprocessing.set_start_method("fork", force=True)
    vision.set_seed(seed)
    loaders = vision.ImageDataLoaders.from_folder(
        folder / "train",
        valid_pct=_VAL_FRACTION,
        seed=seed,
        item_tfms=vision.Resize(224),
        batch_tfms=vision.aug_transforms(),
    )
    learner = vision.vision_learner(
        loaders, name, metrics=vision.error_rate, pretrained_cfg_overlay={"file": weights}
    )
    learner.fine_tune(epochs)
    trained_at = time.time()
    test = loaders.test_dl(vision.get_image_files(folder / "test"), with_labels=True)
    return trained_at, float(vision.accuracy(*learner.get_preds(dl=test)))


def probe(folder: Path, name: str, weights: str, seed: int) -> tuple[float, float]:
    """Fit a logistic regression to the standardised features of the frozen network."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler
    from timm.data.config import resolve_data_config
    from timm.data.transforms_factory import create_transform
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    net = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay={"file": weights})
    net.eval()
    transform = create_transform(**resolve_data_config({}, model=net))

    def features_and_labels(split: str) -> tuple[Any, list[str]]:
        images = ImageFolder(folder / split, transform)
        with torch.inference_mode():
            features = np.concatenate([net(batch) for batch, _ in DataLoader(images, 32)])
        return features, [images.classes[target] for target in images.targets]

    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000, random_state=seed))
    classifier.fit(*features_and_labels("train"))
    return time.time(), classifier.score(*features_and_labels("test"))


if __name__ == "__main__":
    peer, folder, name, weights, *numbers = sys.argv[1:]
    print("\n", *globals()[peer](Path(folder), name, weights, *map(int, numbers)))

from collections import OrderedDict

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import secateur
from secateur.data.images import ImageDataset, Preprocessing, open_splits
from secateur.models import Origin
from secateur.storage import Lineage, set_lineage

# Markup, a template, maths and another script. It names modules and files, so it has no dot or slash.
ODD = '"><u id=odd>{{7*7}}$\\x$[red]猫&amp;'


@pytest.fixture(scope="session")
def odd():
    return ODD


@pytest.fixture(scope="session")
def result(tmp_path_factory):
    """A deep cut of a classifier whose model, layers, classes and files all have odd names."""
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 3),
    ]
    model = nn.Sequential(OrderedDict((f"layer{n}{ODD}", layer) for n, layer in enumerate(layers)))
    names, preprocessing = [f"class{n}{ODD}" for n in range(3)], Preprocessing((8, 8))
    set_lineage(model, Lineage(Origin(f"model{ODD}.py:net", {}, preprocessing, names)))

    folder = tmp_path_factory.mktemp("odd")
    pixels = np.random.default_rng(0).integers(256, size=(300, 8, 8, 3), dtype=np.uint8)
    with torch.no_grad():
        inputs = preprocessing.normalise(torch.from_numpy(pixels).permute(0, 3, 1, 2))
        model[-1].bias -= model(inputs).mean(0)
        labels = model(inputs).argmax(1)
    for index, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / names[label]).mkdir(exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"file{index}{ODD}.png")

    images, runtime = (
        ImageDataset(open_splits(folder)["all"], preprocessing, names),
        secateur.Runtime("torch"),
    )
    data = torch.randn(60, 3, 8, 8)
    return secateur.prune(model, data, test=images, keep_macs=0.15, runtime=runtime, thumbnails=True)

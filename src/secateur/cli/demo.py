"""`secateur demo`."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import secateur
from secateur import storage
from secateur.api.training import train
from secateur.backends import Runtime
from secateur.cli import flags
from secateur.cli.session import Answer, saved_in, signed
from secateur.data.images import ImageDataset, Preprocessing, from_arrays
from secateur.train import Training

_HELD_OUT = 500
_PREPROCESSING = Preprocessing((16, 16), mean=(0.3,), std=(0.35,))


def run(output: flags.OptionalOutput) -> Answer:
    folder = output.out or _unused_folder()
    storage.check_writable(folder, output.force)
    digits = load_digits()
    pixels, names = (digits.images * 255 / 16).astype(np.uint8), [str(digit) for digit in range(10)]
    order = np.random.default_rng(0).permutation(len(pixels))
    test, images = (from_arrays(pixels[x], digits.target[x], names) for x in np.split(order, [_HELD_OUT]))

    model = train(
        "cifar:resnet20",
        images,
        width=2,
        channels=1,
        preprocessing=vars(_PREPROCESSING),
        training=Training(epochs=4, batch_size=32),
    ).model
    result = secateur.prune(
        model,
        ImageDataset(images, _PREPROCESSING, labelled=False),
        test=ImageDataset(test, _PREPROCESSING),
        keep_macs=0.3,
        round_to=16,
        runtime=Runtime(precision="int8"),
    )
    result = replace(result, report=signed(result.report))
    result.save(folder, force=output.force)

    first, *others = result.tables()
    story = (
        f"Trained on {len(images):,} of scikit-learn's handwritten digits, then pruned and quantised with no "
        "labels and no more training."
    )
    return Answer(result.report, saved_in(folder, [replace(first, notes=[story, *first.notes]), *others]))


def _unused_folder() -> Path:
    names = (Path("secateur-demo" if turn == 1 else f"secateur-demo-{turn}") for turn in count(1))
    return next(folder for folder in names if not folder.exists())

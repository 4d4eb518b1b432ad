"""`secateur demo`."""

from dataclasses import replace

import numpy as np
from sklearn.datasets import load_digits

import secateur
from secateur import storage
from secateur.api.training import train
from secateur.cli import flags
from secateur.cli.session import Answer, saved_in, signed
from secateur.data.images import ImageDataset, Preprocessing, from_arrays
from secateur.train import Training

_HELD_OUT = 500
_PREPROCESSING = Preprocessing((16, 16), mean=(0.3,), std=(0.35,))


def run(output: flags.OptionalOutput) -> Answer:
    if output.out is not None:
        storage.check_writable(output.out, output.force)
    digits = load_digits()
    pixels, names = (digits.images * 255 / 16).astype(np.uint8), [str(digit) for digit in range(10)]
    order = np.random.default_rng(0).permutation(len(pixels))
    test, images = (from_arrays(pixels[x], digits.target[x], names) for x in np.split(order, [_HELD_OUT]))
    model = train(
        "cifar:resnet20",
        images,
        channels=1,
        preprocessing=vars(_PREPROCESSING),
        training=Training(epochs=8, batch_size=32),
    ).model
    result = secateur.prune(
        model,
        ImageDataset(images, _PREPROCESSING, labelled=False),
        test=ImageDataset(test, _PREPROCESSING),
        keep_macs=0.5,
    )
    result = replace(result, report=signed(result.report))
    if output.out is not None:
        result.save(output.out, force=output.force)
    (table,) = result.tables()
    story = (
        f"Trained on {len(images):,} of scikit-learn's handwritten digits, then pruned with no labels "
        "and no more training."
    )
    hint = [] if output.out else ["Add `--out demo` to save the model and its report."]
    return Answer(result.report, saved_in(output.out, [replace(table, notes=[story, *table.notes, *hint])]))

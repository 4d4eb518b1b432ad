"""Each command's flags and help. The work is imported only when it runs."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from secateur.cli import flags
from secateur.cli.declaring import app, command
from secateur.cli.flags import flag


def _print_version(asked: bool) -> None:
    if asked:
        print(f"secateur {version('secateur')}")
        raise typer.Exit


@app.callback()
def secateur(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Make a trained network smaller and faster by removing channels. Try `secateur demo`."""


@command("demo.run", "--out demo")
def demo(output: flags.OptionalOutput) -> None:
    """Train and prune a small network, with no download."""


@command("pruning.prune", "timm:resnet18.a1_in1k --data images --keep-macs 75% --out pruned")
def prune(
    model: flags.Model,
    data: flags.Data,
    budget: flags.Budget,
    output: flags.Output,
    training: flags.Training,
    timing: flags.Timing,
    method: Annotated[
        str, flag("auto, adaptive, rank, cluster, slimming, similarity, l1 or fpgm.", "NAME")
    ] = "auto",
    settings: flags.Settings = None,
    allow: Annotated[
        list[str] | None, flag("What else may change: blocks, factors, resolution, all or none.", "NAMES")
    ] = None,
    ignore: flags.Ignore = None,
    round_to: flags.RoundTo = None,
    labels: Annotated[bool, flag("Use the images' labels, if they have any.")] = True,
    thumbnails: Annotated[bool, flag("Show up to eight of your images in the report.")] = False,
    seed: flags.Seed = 0,
) -> None:
    """Prune a model to one budget, and save it with a report.

    Of data with splits, train is for calibration, val for decisions, and test for the final figure only.
    After an interruption, the same command resumes.
    """


@command("using.inspect", "timm:mobilenetv2_100.ra_in1k")
def inspect(model: flags.Model, ignore: flags.Ignore = None) -> None:
    """Show layers, groups, costs, and what is frozen and why."""


@command(
    "training.train", "cifar:vgg16 --width 0.25 --data cifar10 --epochs 30 --training batch_size=64 --out vgg"
)
def train(
    model: flags.Model,
    data: flags.Data,
    output: flags.Output,
    training: flags.Training,
    width: Annotated[float, flag("A multiplier on a cifar: model's widths.", "X")] = 1.0,
    channels: Annotated[int | None, flag("The input's channels: 1 or 3.", "N")] = None,
    pretrained: Annotated[bool, flag("Start from the published weights, if there are any.")] = True,
    hold_out: Annotated[int, flag("Keep N images out, the last of each class, to score on.", "N")] = 0,
    seed: flags.Seed = 0,
) -> None:
    """Train or fine-tune a classifier on your images.

    A trained head keeps the classes that it knows, and gains the new ones. The default is 10 epochs. After
    an interruption, the same command resumes.
    """


@command("using.evaluate", "pruned --data images")
def eval_(
    model: flags.Model,
    data: flags.DataPath,
    split: Annotated[
        str | None, flag("train, val or test. The default is the last there is.", "NAME")
    ] = None,
) -> None:
    """Measure the accuracy, mAP, mIoU or PSNR of a model or an ONNX file."""


@command("predicting.predict", "pruned cat.jpg holiday/ --top 3")
def predict(
    model: flags.Model,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGES...", help="Image files or folders.")],
    output: flags.Pictures,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Classes to show for each image.")] = 1,
) -> None:
    """Run a model or an ONNX file on images: classes, boxes, masks or restored images."""


@command("studies.sensitivity", "vgg --data cifar10 --out sensitivity")
def sensitivity(
    model: flags.Model,
    data: flags.Data,
    output: flags.OptionalOutput,
    samples: Annotated[int, flag("The most validation images to score each cut on.", "N")] = 500,
    retrain_steps: Annotated[int, flag("Retrain each cut for N steps, in place of repair.", "N")] = 0,
    ignore: flags.Ignore = None,
    seed: flags.Seed = 0,
) -> None:
    """Prune each layer alone, from 0 to 95%, and score it."""


@command(
    "studies.compare", "vgg --data cifar10 --methods auto,l1 --keep-macs 75%,50% --epochs 1 --out comparison"
)
def compare(
    model: flags.Model,
    data: flags.Data,
    budgets: flags.Budgets,
    output: flags.OptionalOutput,
    training: flags.Training,
    methods: Annotated[str | None, flag("Separated by commas. The default is all.", "NAMES")] = None,
    settings: Annotated[
        list[str] | None, flag("A setting of one method. Repeatable.", "METHOD.NAME=VALUE", "--set")
    ] = None,
    ignore: flags.Ignore = None,
    round_to: flags.RoundTo = None,
    seed: flags.Seed = 0,
) -> None:
    """Try several methods and budgets, with equal training."""


@command("using.export", "pruned --out model.onnx")
def export(
    model: flags.Model,
    out: Annotated[Path, flag("The file to write: .onnx or .pt2.", "FILE")],
    opset: flags.Opset = None,
    force: flags.Force = False,
) -> None:
    """Write a checked ONNX or torch.export file."""

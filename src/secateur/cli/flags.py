"""The flags, in groups that commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def flag(text: str, metavar: str | None = None, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar)


ModelName = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="timm:NAME, torchvision:NAME, hf:REPO, cifar:NAME, yolo:FILE.pt, file.py:factory "
        "or a saved folder.",
    ),
]
DataPath = Annotated[
    Path, flag("Images: a folder, or a .csv, .parquet, .npz, .yaml or .json file.", "PATH", "--data")
]
Ignore = Annotated[list[str] | None, flag("A submodule that keeps its channels. Repeatable.", "NAME")]
RoundTo = Annotated[int | None, flag("Keep widths at multiples of this.", "N")]
Settings = Annotated[list[str] | None, flag("A setting of the method. Repeatable.", "NAME=VALUE", "--set")]
Opset = Annotated[int | None, flag("The ONNX operator set, from 13.", "N")]
Seed = Annotated[int, Option(min=0, metavar="N", help="The seed of all that is random.")]
Force = Annotated[bool, flag("Replace an earlier result.", None, "--force")]
Json = Annotated[bool, flag("Print JSON instead of tables.", None, "--json")]


@dataclass(frozen=True)
class Model:
    name: ModelName
    weights: Annotated[Path | None, flag("A .safetensors or torch.save file.", "FILE")] = None
    factory: Annotated[str | None, flag("What built a saved folder's model.", "FILE.py:NAME")] = None
    device: Annotated[str, flag("cpu, cuda or cuda:N. auto takes CUDA if there is one.", "NAME")] = "auto"
    size: Annotated[str | None, flag("Preprocessing: the input's size.", "N|HxW")] = None
    crop: Annotated[float | None, flag("Preprocessing: the share that the centre crop keeps.", "X")] = None
    mean: Annotated[str | None, flag("Preprocessing: the mean, on a scale of 0 to 1.", "X|R,G,B")] = None
    std: Annotated[str | None, flag("Preprocessing: the standard deviation.", "X|R,G,B")] = None
    interpolation: Annotated[str | None, flag("Preprocessing: bilinear, bicubic, nearest...", "NAME")] = None
    squash: Annotated[bool | None, flag("Preprocessing: give up the aspect ratio.")] = None
    pad: Annotated[bool | None, flag("Preprocessing: fit the long side, and pad with the mean.")] = None
    bgr: Annotated[bool | None, flag("Preprocessing: give the channels as blue, green, red.")] = None
    fill: Annotated[int | None, flag("Preprocessing: the grey level to pad with, 0 to 255.", "N")] = None
    task: Annotated[
        str | None, flag("classification, detection, segmentation, restoration or embedding.", "NAME")
    ] = None
    decode: Annotated[str | None, flag("A detector's corners and scores.", "FILE.py:NAME")] = None


@dataclass(frozen=True)
class Data:
    data: DataPath
    val: Annotated[Path | None, flag("Images for decisions, in place of the val split.", "PATH")] = None
    test: Annotated[Path | None, flag("Images for the final figure, in place of that split.", "PATH")] = None


@dataclass(frozen=True)
class Budget:
    keep_macs: Annotated[str | None, flag("Budget: the MACs to keep, as 0.5, 50% or 300M.", "AMOUNT")] = None
    keep_params: Annotated[str | None, flag("Budget: the parameters to keep.", "AMOUNT")] = None
    keep_channels: Annotated[str | None, flag("Budget: the prunable channels to keep.", "AMOUNT")] = None
    speedup: Annotated[str | None, flag("Budget: at least so many times as fast, measured.", "RATIO")] = None
    max_drop: Annotated[str | None, flag("Budget: lose at most so many points on val.", "POINTS")] = None


@dataclass(frozen=True)
class Budgets:
    keep_macs: Annotated[str | None, flag("Budgets: the MACs to keep, as 75%,50%.", "AMOUNTS")] = None
    keep_params: Annotated[str | None, flag("Budgets: the parameters to keep.", "AMOUNTS")] = None
    keep_channels: Annotated[str | None, flag("Budgets: the prunable channels to keep.", "AMOUNTS")] = None


@dataclass(frozen=True)
class Training:
    epochs: Annotated[float | None, flag("Epochs of training. May be a fraction.", "X")] = None
    training: Annotated[
        list[str] | None, flag("A training setting, such as learning_rate=0.01. Repeatable.", "NAME=VALUE")
    ] = None


@dataclass(frozen=True)
class Timing:
    runtime: Annotated[str | None, flag("onnxruntime (the default), openvino or torch.", "NAME")] = None
    precision: Annotated[str, flag("Of the file that ships: float32, float16 or int8.", "NAME")] = "float32"
    measure: Annotated[
        str | None, flag("Your timer: it takes an ONNX file, and prints milliseconds.", "COMMAND")
    ] = None
    timeout: Annotated[float, flag("The seconds that your timer may take.", "X")] = 600
    opset: Opset = None
    batch_size: Annotated[int, flag("Timing: the batch size.", "N")] = 1
    threads: Annotated[int, flag("Timing: the number of threads.", "N")] = 1


@dataclass(frozen=True)
class Output:
    out: Annotated[Path, flag("The folder to write.", "DIR")]
    force: Force = False


@dataclass(frozen=True)
class OptionalOutput:
    out: Annotated[Path | None, flag("A folder for the report and its plot.", "DIR")] = None
    force: Force = False


@dataclass(frozen=True)
class Pictures:
    out: Annotated[Path | None, flag("A folder for drawn boxes, masks or restored images.", "DIR")] = None
    force: Force = False

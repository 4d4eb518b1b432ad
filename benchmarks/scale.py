"""Peak memory and CPU time of `prune`, `eval` and `train`, as the number of images grows tenfold.

python benchmarks/scale.py CIFAR10 WEIGHTS OUT [--images 2000] [--forms parquet,folders]

CIFAR10 is a folder of Parquet shards with a train split, and WEIGHTS fit cifar:resnet20. Each command
runs in a process of its own, so the figures include starting Python and PyTorch.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from comparisons import markdown, write_table


def write(source: Path, form: str, count: int, folder: Path) -> None:
    """The first `count` training images. Run apart, because a child inherits its parent's peak memory."""
    import pyarrow.dataset
    import pyarrow.parquet

    table = pyarrow.dataset.dataset(sorted(source.glob("train-*.parquet"))).head(count)
    folder.mkdir()
    if form == "parquet":
        pyarrow.parquet.write_table(table, folder / "images.parquet", row_group_size=1000)
        return
    for index, row in enumerate(table.to_pylist()):
        (place := folder / str(row["label"])).mkdir(exist_ok=True)
        (place / f"{index}.webp").write_bytes(row["img"]["bytes"])


def measured(*arguments: object) -> tuple[float, float]:
    """The command's peak resident memory in MiB, and its CPU seconds."""
    command = [sys.executable, "-m", "secateur", *map(str, arguments), "--device", "cpu"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=2000, help="in the smaller set")
    parser.add_argument("--forms", default="parquet,folders")
    args = parser.parse_args()

    counts = args.images, 10 * args.images
    trained = ["cifar:resnet20", "--weights", args.weights]
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        output = ["--out", Path(scratch, "out"), "--force"]
        commands = {
            "prune": [*trained, "--keep-macs", "50%", *output],
            "eval": trained,
            "train": ["cifar:resnet20", "--width", 0.25, "--epochs", 1, *output],
        }
        for form in args.forms.split(","):
            folders = [Path(scratch, f"{form}-{count}") for count in counts]
            with ProcessPoolExecutor(1) as pool:
                for count, folder in zip(counts, folders, strict=True):
                    pool.submit(write, args.data, form, count, folder).result()
            for name, flags in commands.items():
                cells = (
                    "{:,.0f} MiB, {:.0f} s".format(*measured(name, *flags, "--data", x)) for x in folders
                )
                lines.append([f"`{name}`", form, *cells])
    write_table(args.out, "scale", markdown(["Command", "Data", *(f"{x:,} images" for x in counts)], lines))


if __name__ == "__main__":
    main()

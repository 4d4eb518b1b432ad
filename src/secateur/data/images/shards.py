"""Which of a folder's Parquet files make up each split."""

import re
from collections import defaultdict
from pathlib import Path

from secateur.data.images.layout import is_litter, split_mentioned, split_named
from secateur.errors import SecateurError

_PLACES = ("*.parquet", "*/*.parquet", "*/*/*.parquet", "data/*/*/*.parquet")
_NUMBERING = re.compile(r"([-_.]?(part|shard))?[-_.]?\d+(-of-\d+(-[0-9a-f]+)?)?$")


def shards_by_split(folder: Path) -> dict[str, list[Path]]:
    """Other splits, such as `extra` beside `train`, are left out."""
    found: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in _shards(folder):
        split = split_mentioned(str(path.relative_to(folder))) or "all"
        is_series = split_mentioned(path.stem) or "-of-" in path.stem
        found[split][path.parent / _NUMBERING.sub("", path.stem) if is_series else path.parent].append(path)
    if len(found) > 1:
        found.pop("all", None)
    configurations = {
        _place(folder, paths[0], split)[0] for split, series in found.items() for paths in series.values()
    }
    if len(configurations) > 1:
        names = " or ".join(sorted(map(str, configurations)))
        raise SecateurError(f"{folder}: holds several configurations; name {names}")
    return {split: _one_series(folder, split, list(series.values())) for split, series in found.items()}


def _shards(folder: Path) -> list[Path]:
    """Each file once, however many links lead to its folder."""
    shards: dict[Path, Path] = {}
    for path in (path for place in _PLACES for path in sorted(folder.glob(place))):
        if not any(map(is_litter, path.relative_to(folder).parts)):
            shards.setdefault(path.parent.resolve() / path.name, path)
    return list(shards.values())


def _place(folder: Path, shard: Path, split: str) -> tuple[Path, str]:
    """The folder of the shard's configuration, and the full name of its split."""
    for part in shard.relative_to(folder).parent.parts:
        if split_mentioned(part) == split:
            return folder, part
        folder /= part
    return folder, _NUMBERING.sub("", shard.stem)


def _one_series(folder: Path, split: str, series: list[list[Path]]) -> list[Path]:
    """`train` is preferred to `train_extra`."""
    series = [paths for paths in series if split_named(_place(folder, paths[0], split)[1])] or series
    if len(series) > 1:
        raise SecateurError(
            f"{series[0][0]} and {series[1][0]} are not shards of one split; "
            "name one, or number them, as in train-0.parquet and train-1.parquet"
        )
    return series[0]

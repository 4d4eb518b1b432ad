"""Match the data's classes to the model's outputs, by name."""

import difflib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from secateur.data.images.imageset import ImageSet
from secateur.data.images.layout import folded
from secateur.errors import SecateurError

logger = logging.getLogger(__name__)

IMAGENET_CLASSES = 1000


def match_labels(images: ImageSet, class_names: Sequence[str] | None, outputs: int | None) -> np.ndarray:
    """The index of the model's output that is right for each image."""
    assert images.labels is not None
    return match_classes(images.source, images.labels, images.class_names, class_names, outputs, images.name)


def match_classes(
    source: str,
    labels: np.ndarray,
    names: list[str] | None,
    class_names: Sequence[str] | None,
    outputs: int | None,
    place: Callable[[int], str],
) -> np.ndarray:
    """`labels` index `names`, and `place` says where one of them stands."""
    if outputs is None and class_names is not None:
        outputs = len(class_names)
    if outputs is None:
        return labels
    if names is None:
        if labels.max(initial=0) >= outputs:
            raise SecateurError(
                f"{place(int(labels.argmax()))}: label {labels.max()}, but the model has {outputs} classes"
            )
        return labels
    matches = outputs_named(names, class_names, outputs)
    if matches is None:
        if class_names:
            logger.warning("%s: no class name is one of the model's, so they are taken in order", source)
        return labels
    for label in np.unique(labels):
        name, found = names[label], matches[label]
        if len(found) > 1:
            raise SecateurError(
                f"{source}: the class '{name}' could be any of the model's classes "
                f"{sorted(found)}; name it by its number"
            )
        if not found:
            raise SecateurError(f"{source}: {_why_unknown(len(names), name, class_names, outputs)}")
    return np.array([min(found, default=0) for found in matches], np.int64)[labels]


def outputs_named(names: list[str], class_names: Sequence[str] | None, outputs: int) -> list[set[int]] | None:
    """The outputs that each name may mean. None if there is only their order to go by."""
    own = list(class_names) if class_names and len(class_names) == outputs else []
    if own == names:  # even if a name occurs twice
        return [{output} for output in range(outputs)]
    if not own and len(names) == outputs:
        return None
    # "a" and "A" are two classes of handwriting.
    cased = {x for x in names if len(x) == 1 and x != x.swapcase() and x.swapcase() in names} - {*own}
    matches: list[set[int]] = [set() for _ in names]
    for lookup in _lookups(own, outputs):
        matches = [
            found if found or x in cased else lookup(x) for x, found in zip(names, matches, strict=True)
        ]
        if all(matches):
            break
    return None if len(names) == outputs and not any(matches) else matches


def _lookups(class_names: Sequence[str], outputs: int) -> Iterator[Callable[[str], set[int]]]:
    """Ways from a name to the outputs that it may mean, the strictest first."""
    yield _lookup(enumerate(class_names), str)
    yield _lookup(enumerate(class_names), folded)
    # Otherwise "3" could be one output's name and another's number.
    if all(int(name) == index for index, name in enumerate(class_names) if name.isdecimal()):
        yield lambda name: {int(name)} if name.isdecimal() and int(name) < outputs else set()
    if outputs == IMAGENET_CLASSES and (not class_names or _is_imagenet(class_names)):
        synsets, lemmas = zip(*_imagenet(), strict=True)
        yield _lookup(enumerate(synsets), lambda name: folded(name).partition(" ")[0])
        yield _lookup(enumerate(", ".join(words) for words in lemmas), folded)
        yield _lookup(enumerate(words[0] for words in lemmas), folded)
        yield _lookup(((index, word) for index, words in enumerate(lemmas) for word in words), folded)


def _lookup(names: Iterable[tuple[int, str]], key: Callable[[str], str]) -> Callable[[str], set[int]]:
    indices = defaultdict(set)
    for index, name in names:
        indices[key(name)].add(index)
    return lambda name: indices[key(name)]


@cache
def _imagenet() -> list[tuple[str, list[str]]]:
    """Each class's synset and lemmas."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return [(synset, info.label_name_to_description(synset).split(", ")) for synset in info.label_names()]


def _is_imagenet(class_names: Sequence[str]) -> bool:
    """Libraries spell a few of the classes differently, so nine in ten is enough."""
    agreeing = sum(
        folded(name.partition(",")[0]) in map(folded, [synset, *lemmas])
        for name, (synset, lemmas) in zip(class_names, _imagenet(), strict=True)
    )
    return agreeing >= 0.9 * len(class_names)


def _why_unknown(count: int, name: str, class_names: Sequence[str] | None, outputs: int) -> str:
    if not class_names:
        return (
            f"{count} classes, but the model has {outputs} outputs "
            f"and no class names, so '{name}' has no place; name each class by its number"
        )
    close = difflib.get_close_matches(name, class_names, n=1)
    hint = f"did you mean '{close[0]}'?" if close else f"its classes start with {list(class_names[:3])}"
    return f"the model has no class '{name}'; {hint}"

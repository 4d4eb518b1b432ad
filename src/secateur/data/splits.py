"""Which samples are fitted on, which decide, and which give the figures."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import tee

import numpy as np

from secateur import distributed
from secateur.data.batch import Batch
from secateur.data.fingerprints import Fingerprints, fingerprints_of, item_of
from secateur.data.memory import frozen
from secateur.data.samples import Read, Samples
from secateur.errors import SecateurError

CALIBRATION_SAMPLES = 1024
_MOST_VALIDATED = 5000
_MOST_GUARDS = 64
_PASS = 32


class Splits:
    """`train` is fitted on, `val` decides, and `test` gives the figures.

    Every read of `train` leaves a fingerprint of the sample, so a copy of it in another split is known.
    """

    def __init__(
        self,
        data: Samples,
        val: Samples | None = None,
        test: Samples | None = None,
        *,
        least_val: int = 0,
        needs_labels: bool = True,
        most_spare: int = 0,
        trains: bool = False,
        seed: int = 0,
    ) -> None:
        """Decisions need `least_val` samples. With nothing else to score on, `most_spare` may be held out."""
        self._fitted: Fingerprints = {}
        self._decided: set[bytes] = set()
        self._known: dict[Read, Fingerprints] = {}
        self.data, self.trains = data.shuffled(seed), trains
        self.train = self._watched(self.data)
        val, test = _apart_from(data, val), _apart_from(data, test)
        self.val = self._choose_val(val, least_val, needs_labels) if least_val else None
        self.test_source, self.test = self._choose_test(None if least_val else val, test, most_spare)
        if self.val is not None:
            self.count_as_fitted(self.train[:CALIBRATION_SAMPLES])
            self.val = self.unfitted(frozen(self.val if self.val.repeatable else self.val.shuffled(seed)))
            self._decided = _flat([self._fingerprints(self.val)])
        self.steering = self.val
        """What a method may steer by."""
        self._guards = 0

    @property
    def distilled(self) -> Samples:
        """What a repair and a distillation may see."""
        return self.train[: len(self.train) - self._guards]

    @property
    def guard(self) -> Samples:
        """The rest of `train`, which shows whether a distillation helped."""
        return self.train[len(self.train) - self._guards :]

    @property
    def calibration(self) -> Samples:
        return self.distilled[:CALIBRATION_SAMPLES]

    def hold_out_guard(self) -> None:
        self._guards = min(_MOST_GUARDS, len(self.train) // 8)

    def halve_val(self, seed: int) -> None:
        """A method steers by one half, so that it can be judged on the other."""
        if self.val is not None:
            shuffled = self.val.shuffled(seed)
            self.val, self.steering = shuffled[::2], shuffled[1::2]

    def _choose_val(self, val: Samples | None, least: int, needs_labels: bool) -> Samples:
        if needs_labels and not (val or self.data).labelled:
            raise SecateurError(
                "this needs labelled validation data apart from what is fitted on: "
                "give `val`, labels in `data`, or `evaluate`"
            )
        count = len(self.train)
        val = val or self._hold_out(max(min(_MOST_VALIDATED, count // 5), min(least, count // 2)))
        if val is None:
            raise SecateurError("the data is too small to hold some out for validation; give `val`")
        return val

    def _choose_test(
        self, idle_val: Samples | None, test: Samples | None, most_spare: int
    ) -> tuple[str, Samples | None]:
        given = [(source, x) for source, x in (("test", test), ("val", idle_val)) if x is not None]
        if given:
            return next((pair for pair in given if pair[1].labelled), given[0])
        count = len(self.train)
        unread = 0 if self.trains else count - CALIBRATION_SAMPLES
        return "spare", self._hold_out(min(most_spare, max(unread, count // 8, min(64, count // 4))))

    def _hold_out(self, count: int) -> Samples | None:
        if not count:
            return None
        held = np.fromiter(dict.fromkeys(self.train.indices[-count:]), np.int64)
        self.train = self.train[~np.isin(self.train.indices, held)]
        return replace(self.data, indices=held)

    def _watched(self, samples: Samples) -> Samples:
        def read(batches: Iterable[list[int]]) -> Iterator[Batch]:
            asked, sampled = (batches, batches) if isinstance(batches, list) else tee(batches)
            for batch, indices in zip(samples.read(sampled), asked, strict=True):
                if not all(index in self._fitted for index in indices):
                    self._fitted |= fingerprints_of(batch, indices, samples.dataset)
                yield batch

        return replace(samples, read=read)

    def count_as_fitted(self, samples: Samples) -> None:
        """For a part of `train` that will be read later, or was read before an interruption."""
        known = [index for share in distributed.gathered(list(self._fitted)) for index in share]
        for _ in samples[~np.isin(samples.indices, known)].batches(_PASS):
            pass

    def unfitted(self, samples: Samples) -> Samples:
        """One of each of these validation samples, less those that have been fitted on."""
        rest = self._without(samples, set())
        if not len(rest):
            raise SecateurError("every validation sample is also in `data`, and so is fitted on; give others")
        return rest

    def unseen(self, samples: Samples) -> Samples:
        """One of each of these test samples, less any that fitting or a decision has seen."""
        return self._without(samples, self._decided)

    def _without(self, samples: Samples, seen: set[bytes]) -> Samples:
        seen, prints = seen | _flat(distributed.gathered(self._fitted)), self._fingerprints(samples)
        kept = np.zeros(len(samples), bool)
        for position, index in enumerate(samples.indices.tolist()):
            kept[position] = seen.isdisjoint(prints[index])
            seen.update(prints[index])
        return samples[kept]

    def _fingerprints(self, samples: Samples) -> Fingerprints:
        known = self._known.setdefault(samples.read, {})
        new, found = samples[~np.isin(samples.indices, list(known))], Fingerprints()
        for span, batch in zip(new.spans(_PASS), new.batches(_PASS), strict=True):
            found |= fingerprints_of(batch, new.indices[span].tolist(), new.dataset)
        for share in distributed.gathered(found):
            known |= share
        return {index: known[index] for index in samples.indices.tolist()}


def _flat(shares: Iterable[Fingerprints]) -> set[bytes]:
    return {one for share in shares for prints in share.values() for one in prints}


def _apart_from(data: Samples, other: Samples | None) -> Samples | None:
    """Less the dataset items that `data` has too, which a random transform would hide from fingerprints."""
    if other is None or data.dataset is None or other.dataset is None:
        return other
    items = _items(other)
    shared = set(items).intersection(_items(data))
    return other[np.array([item not in shared for item in items])] or None


def _items(samples: Samples) -> list[tuple[int, int]]:
    found = (item_of(samples.dataset, index) for index in samples.indices.tolist())
    return [(id(dataset), index) for dataset, index in found]

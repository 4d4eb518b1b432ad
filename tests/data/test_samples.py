import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from secateur import SecateurError
from secateur.data import as_samples, memory, scores_in, tensors_in

X, Y = torch.arange(60.0).view(10, 3, 2), torch.arange(10)
PAIRS = TensorDataset(X, Y)


class Single(nn.Module):
    def forward(self, x, mask=None):
        return x[:, 0]


class ByName(nn.Module):
    def forward(self, batch):
        return batch["rgb"]


class RegressionData:
    """As a Hugging Face Dataset gives them: lists of numbers, beside columns that are not for the model."""

    def __len__(self):
        return len(X)

    def __iter__(self):
        return map(self.__getitem__, range(len(X)))

    def __getitem__(self, index):
        return {"image": Image.new("L", (2, 2)), "pixel_values": X[index].tolist(), "label": index}

    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Double(nn.Module):
    def forward(self, left, right): ...


class Detector(nn.Module):
    def forward(self, images: list[torch.Tensor], targets=None): ...


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


def everything(data, model=None):
    samples = as_samples(data, model or Single())
    return samples.fetch(slice(None))


LABELLED = {
    "loader": lambda: DataLoader(PAIRS, batch_size=10),
    "shuffling loader": lambda: DataLoader(PAIRS, batch_size=4, shuffle=True, drop_last=True),
    "loader of arrays and lists": lambda: DataLoader(
        range(10), 4, collate_fn=lambda rows: (X[rows].numpy(), Y[rows].tolist())
    ),
    "loader of single samples": lambda: DataLoader(PAIRS, batch_size=None),
    "pair of arrays in a list": lambda: [X.numpy(), Y.numpy()],
    "loader with a batch sampler": lambda: DataLoader(PAIRS, batch_sampler=[range(4), range(4, 10)]),
    "dataset": lambda: PAIRS,
    "subset": lambda: Subset(PAIRS, range(10)),
    "iterable dataset": Stream,
    "loader of an iterable dataset": lambda: DataLoader(Stream(), batch_size=3),
    "list of batches": lambda: list(zip(X.split(4), Y.split(4), strict=True)),
    "generator": lambda: zip(X.split(4), Y.split(4), strict=True),
    "one batch as a tuple": lambda: (X, Y),
    "one batch from a loader": lambda: next(iter(DataLoader(PAIRS, batch_size=10))),
    "list of samples": lambda: list(zip(X, Y.tolist(), strict=True)),
    "list of arrays": lambda: list(zip(X.numpy(), Y.numpy(), strict=True)),
    "generator of samples": lambda: zip(X, Y, strict=True),
    "plain object": lambda: type(
        "Plain", (), {"__len__": lambda _: 10, "__getitem__": lambda _, i: PAIRS[i]}
    )(),
    "table of rows": RegressionData,
    "loader with workers": lambda: DataLoader(PAIRS, batch_size=10, num_workers=1, persistent_workers=True),
    "pair of arrays": lambda: (X.numpy(), Y.numpy()),
    "fields that forward does not name": lambda: [{"id": -Y, "Image": X, "label": Y, "path": "a"}],
    "fields of any name": lambda: [{"scan": X, "target": Y}],
    "mapping": lambda: {"x": X, "labels": Y},
    "mappings": lambda: [{"x": x, "label": y} for x, y in zip(X.split(4), Y.split(4), strict=True)],
}
UNLABELLED = {
    "tensor": lambda: X,
    "array": X.numpy,
    "list of tensors": lambda: list(X.split(4)),
    "tuple of tensors": lambda: X.split(4),
    "dataset": lambda: TensorDataset(X),
    "loader of a tensor": lambda: DataLoader(X, batch_size=4),
}


@pytest.mark.parametrize("form", LABELLED)
def test_labelled_data(form):
    batch = everything(LABELLED[form]())
    assert torch.equal(*batch.inputs, X)
    assert torch.equal(batch.target, Y)


@pytest.mark.parametrize("form", UNLABELLED)
def test_unlabelled_data(form):
    batch = everything(UNLABELLED[form]())
    assert torch.equal(*batch.inputs, X)
    assert batch.target is None


def test_a_sampler_keeps_a_loader_to_its_split():
    loader = DataLoader(PAIRS, batch_size=4, sampler=SubsetRandomSampler([7, 2, 5]))
    assert everything(loader).target.tolist() == [2, 5, 7]


def test_shuffling_keeps_inputs_with_their_labels():
    batches = list(as_samples(PAIRS, Single()).shuffled(0).batches(4))
    labels = torch.cat([batch.target for batch in batches])
    assert [batch.size for batch in batches] == [4, 4, 2]
    assert sorted(labels.tolist()) == Y.tolist() != labels.tolist()
    assert torch.equal(torch.cat([batch.args[0] for batch in batches]), X[labels])


@pytest.mark.parametrize("data", [(X, -X, Y), [(X, -X, Y)], [((X, -X), Y)], TensorDataset(X, -X, Y)])
def test_the_signature_tells_a_second_input_from_a_label(data):
    batch = everything(data, Double())
    assert torch.equal(batch.args[1], -X)
    assert torch.equal(batch.target, Y)


def test_a_mapping_may_itself_be_the_input():
    (given,) = everything([{"rgb": X, "depth": -X}], ByName()).args
    assert torch.equal(given["depth"], -X)


def test_images_without_a_batch_axis_are_samples():
    images = torch.rand(5, 3, 4, 4)
    for form in (list, iter):
        assert torch.equal(*everything(form(images), nn.Conv2d(3, 2, 1)).inputs, images)


def test_a_generator_may_refill_its_buffer():
    buffer = torch.empty(2, 3, 2)
    assert torch.equal(*everything(buffer.copy_(batch) for batch in X.split(2)).inputs, X)


def test_a_detectors_batches_stay_whole():
    pictures, boxes = (
        [torch.rand(3, 4, 4), torch.rand(3, 5, 6)],
        [{"boxes": torch.rand(n, 4)} for n in (1, 3)],
    )
    (batch,) = as_samples([(pictures, boxes)], Detector()).batches(8)
    assert batch.size == 2
    torch.testing.assert_close(batch.target, boxes)
    assert as_samples(pictures, Detector()).example().size == 2


@pytest.mark.parametrize("form", [list, iter, lambda items: Subset(items, range(20))])
def test_a_detectors_samples_are_gathered_in_lists(form):
    pairs = [(torch.rand(1, 4, 4 + n % 3), {"boxes": torch.rand(n, 4)}) for n in range(20)]
    pictures, boxes = map(list, zip(*pairs, strict=True))
    for data, targets in ((pairs, boxes), (pictures, [])):
        batches = list(as_samples(form(data), Detector()).batches(2))
        assert max(batch.size for batch in batches) <= 2
        torch.testing.assert_close([x for batch in batches for x in batch.args[0]], pictures)
        torch.testing.assert_close([x for batch in batches for x in batch.target or []], targets)


def test_three_listed_images_are_not_taken_for_three_stacks():
    pictures = list(torch.rand(3, 3, 4, 4))
    torch.testing.assert_close(as_samples(pictures, Detector()).example().args[0], pictures)


def test_batches_of_several_sizes_are_not_mixed():
    samples = as_samples([torch.rand(2, 3, 4), torch.rand(3, 3, 5)], Single())
    assert [batch.args[0].shape for batch in samples.batches(8)] == [(2, 3, 4), (3, 3, 5)]


def test_an_endless_stream_is_sampled_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(memory, "STREAM_SAMPLES", 1000)
    monkeypatch.setattr(memory, "STREAM_BYTES", 80)
    kept = everything(torch.full((1, 1), float(n)) for n in itertools.count()).args[0]
    assert len(kept) == 20
    assert 500 < kept.max() < 1000


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "data is empty"),
        (X[:0], "data is empty"),
        ("folder", "must be a DataLoader"),
        (None, "must be a DataLoader"),
        (["text"], "a batch must be"),
        ({"x": "text"}, "holds no tensor"),
        ({"rgb": X, "depth": X}, r"cannot tell which of a batch's fields \(rgb, depth\)"),
        (torch.tensor(1.0), "holds no tensor"),
        (X * np.nan, "NaN or infinity"),
        (Subset([torch.rand(2), torch.rand(3)], [0, 1]), "do not stack"),
    ],
)
def test_bad_data_names_the_cause(data, cause):
    with pytest.raises(SecateurError, match=cause):
        everything(data)


def test_tensors_are_found_in_objects_that_refer_to_themselves():
    class Output:
        pass

    output = Output()
    vars(output).update(scores=X, itself=output, model=nn.Linear(2, 2), more=[{"labels": Y}])
    assert list(map(id, tensors_in(output))) == [id(X), id(Y)]


def test_only_a_classifier_has_scores():
    table = X[:, 0]
    assert scores_in({"logits": table, "features": X}) is table
    assert scores_in(X) is None
    assert scores_in([{"boxes": table}]) is None

"""The user's data in one form: samples that can be counted, drawn and batched."""

from secateur.data.batch import Batch, scores_in, tensors_in
from secateur.data.samples import Samples
from secateur.data.sources import as_samples

__all__ = ["Batch", "Samples", "as_samples", "scores_in", "tensors_in"]

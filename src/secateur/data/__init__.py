"""The user's data in one form: samples that can be counted, drawn and batched, and their splits."""

from secateur.data.batch import Batch, has_boxes, scores_in, tensors_in, with_tensors
from secateur.data.samples import Samples
from secateur.data.sources import as_samples, example_of
from secateur.data.splits import Splits

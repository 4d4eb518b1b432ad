"""Images as people keep them on disk, turned into the tensors and labels that a model expects."""

from secateur.images.arrays import from_arrays
from secateur.images.dataset import ImageDataset, mean_and_std
from secateur.images.decoding import MAX_PIXELS
from secateur.images.folders import open_files
from secateur.images.imageset import ImageSet
from secateur.images.preprocessing import Preprocessing
from secateur.images.sources import open_splits

__all__ = [
    "MAX_PIXELS",
    "ImageDataset",
    "ImageSet",
    "Preprocessing",
    "from_arrays",
    "mean_and_std",
    "open_files",
    "open_splits",
]

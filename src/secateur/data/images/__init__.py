"""Images as people keep them on disk, turned into the tensors and labels that a model expects."""

from secateur.data.images.annotated import open_annotated
from secateur.data.images.annotations import AnnotatedImages
from secateur.data.images.arrays import from_arrays
from secateur.data.images.dataset import ImageDataset, mean_and_std
from secateur.data.images.decoding import MAX_PIXELS
from secateur.data.images.folders import open_files
from secateur.data.images.imageset import ImageSet
from secateur.data.images.preprocessing import Preprocessing
from secateur.data.images.sources import open_splits

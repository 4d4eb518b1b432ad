"""Saved folders, and outputs that appear whole or not at all."""

from secateur.storage.atomic import check_writable, write_file, write_folder
from secateur.storage.folder import load, read_lineage, save, weights_file
from secateur.storage.lineage import Lineage, lineage_of, set_lineage
from secateur.storage.resume import claim, resumable

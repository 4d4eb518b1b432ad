"""Apply: the edits that make a model cheaper, and the plan that lists them."""

from secateur.transforms.base import Transform
from secateur.transforms.blocks import Block, RemoveBlocks, find_blocks
from secateur.transforms.channels import SliceChannels
from secateur.transforms.factors import Factorise
from secateur.transforms.freedom import Freedom
from secateur.transforms.plan import Plan
from secateur.transforms.resolution import Resize

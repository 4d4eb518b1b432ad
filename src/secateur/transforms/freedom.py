"""What may change besides channel counts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import nn

from secateur.data import Samples
from secateur.graph import Graph, Layer, Placement
from secateur.transforms.blocks import Block, find_blocks
from secateur.transforms.factors import find_factorable
from secateur.transforms.resolution import Resize, find_sizes

_IMAGE_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Freedom:
    blocks: Sequence[Block] = ()
    """Those that may go whole."""
    factors: Sequence[Layer] = ()
    """Those that may be split."""
    sizes: dict[Resize, Graph] = field(default_factory=dict)
    """The smaller inputs, from the largest down, and the graph at each."""

    @classmethod
    def find(
        cls,
        model: nn.Module,
        graph: Graph,
        samples: Samples,
        allow: Collection[str],
        *,
        for_time: bool = False,
        dense: bool = False,
    ) -> Freedom:
        example = Placement.of(model).move(samples.example())
        factors = find_factorable(model, graph, example) if "factors" in allow else []
        if for_time:
            # Runtimes have a kernel of their own for an image's few channels, which a half would miss.
            factors = [layer for layer in factors if layer.inputs.size > _IMAGE_CHANNELS]
        return cls(
            find_blocks(model, graph, example) if "blocks" in allow else (),
            factors,
            find_sizes(model, graph, samples, dense) if "resolution" in allow else {},
        )

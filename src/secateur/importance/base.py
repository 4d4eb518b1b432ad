"""An importance criterion, what it is shown, and the two that need only the weights."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from secateur import distributed
from secateur.calibration import DEFAULTS, Curvature, EngineConfig
from secateur.errors import SecateurError
from secateur.graph import Graph, Group
from secateur.importance.filters import filters, l1_norms
from secateur.progress import track


@dataclass(frozen=True, eq=False)
class Channels:
    """One group's channels. Each tensor has a row for each of them."""

    model: nn.Module
    graph: Graph
    group: Group
    consumers: Sequence[Curvature]
    """The statistics of the layers that take them in."""
    config: EngineConfig

    @property
    def filters(self) -> torch.Tensor:
        """The weights that produce each channel, in all layers, end to end."""
        return filters(self.model, self.graph, self.group)

    @property
    def variance(self) -> torch.Tensor:
        """Of each channel's activations, summed over its consumers."""
        return self.total((x, x.stats.covariance) for x in self.consumers)

    @property
    def grad_moment(self) -> torch.Tensor:
        """The mean square of the output's gradient at each channel, summed over its consumers."""
        return self.total((x, x.grad_moment) for x in self.consumers)

    def total(self, moments: Iterable[tuple[Curvature, torch.Tensor]]) -> torch.Tensor:
        """Sum the diagonals of some consumers' moments by channel."""
        total = np.zeros(self.group.size)
        for consumer, moment in moments:
            diagonal = (moment.diagonal() if moment.ndim == 2 else moment).cpu().numpy()
            positions = self.group.positions(consumer.stats.units)
            np.add.at(total, positions[positions >= 0], diagonal[positions >= 0])
        return torch.from_numpy(total).to(next(self.model.parameters()).device)


class Importance(ABC):
    @abstractmethod
    def scores(self, channels: Channels) -> torch.Tensor:
        """One for each channel. The lowest go first. They are compared only within the group."""

    def of_groups(
        self,
        model: nn.Module,
        graph: Graph,
        curvatures: Sequence[Curvature] = (),
        config: EngineConfig = DEFAULTS,
    ) -> dict[Group, np.ndarray]:
        consumers: dict[Group, list[Curvature]] = {group: [] for group in graph.groups}
        for curvature in curvatures:
            for group in graph.groups_on(curvature.stats.units):
                consumers[group].append(curvature)
        return {
            group: self._checked(Channels(model, graph, group, consumers[group], config))
            for group in track(graph.groups, "Ordering channels")
        }

    def _checked(self, channels: Channels) -> np.ndarray:
        scores, size = torch.as_tensor(self.scores(channels)).detach().cpu(), channels.group.size
        if scores.shape != (size,) or scores.isnan().any():
            raise SecateurError(
                f"{type(self).__name__}.scores must give {size} numbers for {channels.group.name}, "
                f"none of them NaN; it gave the shape {list(scores.shape)}"
            )
        return distributed.agreed(scores.numpy())


class L1Norm(Importance):
    """‖filter‖₁ (Li et al. 2017)."""

    def scores(self, channels: Channels) -> torch.Tensor:
        return torch.from_numpy(l1_norms(channels.model, channels.graph, channels.group))


class GeometricMedian(Importance):
    """Σⱼ ‖filter − filterⱼ‖₂, which is least near the geometric median (He et al. 2019)."""

    def scores(self, channels: Channels) -> torch.Tensor:
        rows = channels.filters.cpu().double()
        return torch.cdist(rows, rows).sum(1)

"""Choose a group's channels by how alike their filters are: keep the strongest of each of `width` sets.

k-means (Lloyd 1982) minimises Σ ‖filter − its set's mean‖². Complete linkage merges the two sets whose
largest distance between members is least.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import torch
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform

from secateur.graph import Group


def strongest_of_each_kind(group: Group, filters: torch.Tensor, width: int, seed: int) -> np.ndarray:
    """Make `width` clusters by k-means, and keep the filter with the largest norm in each."""
    # scikit-learn takes a second to import, and nothing else needs it.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    points = filters.double().cpu().numpy()
    norms, importance = np.linalg.norm(points, axis=1), np.zeros(group.size)
    for members, count in _partitions(group, width):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            kinds = KMeans(count, n_init=1, random_state=seed % 2**32).fit_predict(points[members])
        importance[members[_best_of_each(kinds, norms[members])]] = 1
    # Exact copies can leave a cluster empty. The strongest of the rest then take its place.
    return group.best(importance + norms / (2 * norms.max() + 1e-30), width)


def strongest_of_each_clique(
    group: Group, distances: np.ndarray, strengths: np.ndarray, width: int
) -> tuple[np.ndarray, float]:
    """Split the filters into `width` cliques, and keep the strongest of each.

    Also gives the threshold: the distance within which all filters of a clique lie from one another.
    """
    kept, threshold = [], 0.0
    for members, count in _partitions(group, width):
        among, cliques = distances[np.ix_(members, members)], np.arange(len(members))
        if count < len(members):
            cliques = cut_tree(linkage(squareform(among, checks=False), "complete"), count).ravel()
        within = among * (cliques[:, None] == cliques)
        kept.append(members[_best_of_each(cliques, strengths[members])])
        threshold = max(threshold, float(within.max()))
    return np.sort(np.concatenate(kept)), threshold


def order_distances(kernels: list[torch.Tensor]) -> torch.Tensor:
    """Spearman's footrule between the filters' rankings of their input channels, from 0 to 1."""
    strengths = torch.cat([block.norm(dim=2) for block in kernels], 1)
    ranks = strengths.argsort(dim=1, stable=True).argsort(dim=1).to(strengths)
    return torch.cdist(ranks, ranks, p=1) / max(1, ranks.shape[1] ** 2 // 2)


def kernel_distances(kernels: list[torch.Tensor]) -> torch.Tensor:
    """The Euclidean distance between two filters' kernels at the same input channel, averaged over those."""
    total = kernels[0].new_zeros(len(kernels[0]), len(kernels[0]))
    for block in kernels:
        if block.shape[2] == 1:
            total += torch.cdist(block[..., 0], block[..., 0], p=1)
        else:
            for channel in block.unbind(1):
                total += torch.cdist(channel, channel, compute_mode="donot_use_mm_for_euclid_dist")
    return total / sum(block.shape[1] for block in kernels)


def _partitions(group: Group, width: int) -> Iterator[tuple[np.ndarray, int]]:
    """Each partition's channels, and how many of them stay."""
    for partition in np.unique(group.partitions):
        members = np.flatnonzero(group.partitions == partition)
        yield members, len(members) * width // group.size


def _best_of_each(labels: np.ndarray, merit: np.ndarray) -> np.ndarray:
    order = np.argsort(-merit, kind="stable")
    return order[np.unique(labels[order], return_index=True)[1]]

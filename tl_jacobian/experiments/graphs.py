"""Communities in the graph of a vector's correlated coordinates, which are called units."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from tl_jacobian.core.regression import NOISE_FLOOR

Scatter = Float[Tensor, "unit unit"]
Labels = Int[Tensor, " unit"]


@dataclass(frozen=True)
class Partition:
    """`labels` has each unit's community, or −1 for a unit with no edge, such as one that never varies."""

    weights: Float[Tensor, "unit unit"]
    labels: Labels
    modularity: float

    @classmethod
    def of(cls, scatter: Scatter, neighbours: int, seed: int) -> Partition:
        """Join each unit to its most correlated, weighted by the absolute correlation, and split by Louvain."""
        import networkx  # type: ignore[import-untyped]

        variances = scatter.diagonal()
        scales = variances.rsqrt().where(variances > NOISE_FLOOR * variances.max(), 0)
        strengths = (scatter * scales * scales[:, None]).abs().fill_diagonal_(0)
        top = strengths.topk(neighbours)
        chosen = torch.zeros_like(strengths).scatter_(1, top.indices, top.values)
        weights = torch.maximum(chosen, chosen.T)
        if not weights.any():
            raise ValueError("no two coordinates of the stream vary together. Check the prompts and the hooks.")
        first, second = weights.triu().nonzero().T
        graph = networkx.Graph()
        graph.add_weighted_edges_from(zip(first.tolist(), second.tolist(), weights[first, second].tolist()))
        communities = networkx.community.louvain_communities(graph, seed=seed)
        labels = torch.full((len(scatter),), -1, device=scatter.device)
        for label, units in enumerate(communities):
            labels[list(units)] = label
        return cls(weights, labels, networkx.community.modularity(graph, communities))

    @property
    def count(self) -> int:
        return int(self.labels.max()) + 1

    def participation(self) -> Float[Tensor, " unit"]:
        """1 − Σ (the share of a unit's weight that goes to each community)². It is NaN for a unit with no edge."""
        members = (self.labels[:, None] == torch.arange(self.count, device=self.labels.device)).to(self.weights)
        by_community = self.weights @ members
        return 1 - (by_community / by_community.sum(1, keepdim=True)).square().sum(1)


def first_components(scatter: Scatter, labels: Labels) -> Float[Tensor, "unit community"]:
    """Each community's first principal component. They share no unit, so they are orthonormal."""
    components = scatter.new_zeros(len(scatter), int(labels.max()) + 1)
    for label, component in enumerate(components.T):
        units = labels == label
        component[units] = torch.linalg.eigh(scatter[units][:, units]).eigenvectors[:, -1]
    return components

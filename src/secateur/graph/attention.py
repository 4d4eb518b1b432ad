"""`nn.MultiheadAttention` with room to be cut. PyTorch's own holds every width equal to the embedding's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class NarrowAttention(nn.MultiheadAttention):
    """The same parameters and results, with widths read off the weights. `head_dim` keeps the first scale."""

    @property
    def _qkv_same_embed_dim(self) -> bool:
        return False  # keeps a transformer layer from its fused kernel

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        key_padding_mask: torch.Tensor | None = None,
        need_weights: bool = True,
        attn_mask: torch.Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        time = int(self.batch_first and query.ndim == 3)
        q, k, v = (
            x.unflatten(-1, (self.num_heads, -1)).movedim(time, -2)
            for x in self._projected(query, key, value)
        )
        scores = (q * self.head_dim**-0.5) @ k.transpose(-1, -2)
        if attn_mask is not None:
            scores = _masked(scores, attn_mask if attn_mask.ndim == 2 else attn_mask.reshape(scores.shape))
        if key_padding_mask is not None:
            scores = _masked(scores, key_padding_mask[..., None, None, :])
        weights = F.dropout(scores.softmax(-1), self.dropout, self.training)
        output = self.out_proj((weights @ v).movedim(-2, time).flatten(-2))
        return output, (weights.mean(-3) if average_attn_weights else weights) if need_weights else None

    def _projected(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Any:
        values = self.out_proj.in_features
        if self.in_proj_weight is None:
            sizes = [len(self.q_proj_weight)] * 2 + [values]
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        else:
            sizes = [(self.in_proj_weight.shape[0] - values) // 2] * 2 + [values]
            if query is key is value:
                return F.linear(query, self.in_proj_weight, self.in_proj_bias).split(sizes, -1)
            weights = self.in_proj_weight.split(sizes)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.split(sizes)
        return map(F.linear, (query, key, value), weights, biases, strict=True)


def _masked(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Finite, so that a row with nothing to attend to gives no NaN."""
    least = torch.finfo(scores.dtype).min
    return scores.masked_fill(mask, least) if mask.dtype == torch.bool else (scores + mask).clamp(min=least)


def open_attention(model: nn.Module) -> nn.Module:
    """In place, for a working copy."""
    for module in model.modules():
        if type(module) is nn.MultiheadAttention and module.bias_k is None and not module.add_zero_attn:
            module.__class__ = NarrowAttention
    return _without_nesting(model)


def fit_attention(model: nn.Module, *, restore: bool) -> None:
    """In place: the class that each one's sizes need. `restore` brings PyTorch's back where it will do."""
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and type(module) in (
            nn.MultiheadAttention,
            NarrowAttention,
        ):
            if _is_cut(module):
                module.__class__, module.embed_dim = NarrowAttention, len(module.out_proj.weight)
            elif restore:
                module.__class__ = nn.MultiheadAttention
    _without_nesting(model)


def _is_cut(module: nn.MultiheadAttention) -> bool:
    whole, shapes = module.head_dim * module.num_heads, [x.shape for x in module.parameters() if x.ndim == 2]
    apart = [(whole, whole), (whole, module.kdim), (whole, module.vdim)]
    return shapes != [*(apart if module.in_proj_weight is None else [(3 * whole, whole)]), (whole, whole)]


def _without_nesting(model: nn.Module) -> nn.Module:
    """Only the fused kernel takes nested tensors."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and NarrowAttention in map(type, module.modules()):
            module.use_nested_tensor = False
    return model

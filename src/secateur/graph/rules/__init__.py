"""One table of how channels pass through operators. An operator that is not in it freezes its channels."""

from collections.abc import Callable
from functools import partial

import torch

from secateur.graph.dependencies import DependencyBuilder
from secateur.graph.parts import ExecutionPath
from secateur.graph.rules import elementwise, indexing, layers, shapes
from secateur.graph.tape import Op, Tape

Rule = Callable[[DependencyBuilder, Op], None]

_TABLE: dict[Rule, str] = {
    layers.convolution: "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
    layers.deformable: "torchvision::deform_conv2d",
    layers.linear: "linear",
    layers.matmul: "matmul mm bmm addmm baddbmm",
    layers.einsum: "einsum",
    layers.attention: "scaled_dot_product_attention",
    layers.recurrent: "lstm gru rnn_tanh rnn_relu",
    layers.recurrence: "secateur::recurrence",
    layers.feedback: "secateur::feedback",
    layers.final_states: "secateur::final_states",
    layers.embedding: "embedding",
    layers.per_channel: "batch_norm instance_norm prelu",
    layers.group_norm: "group_norm",
    layers.layer_norm: "layer_norm rms_norm",
    # These are in addition to the operators that PyTorch tags as pointwise.
    elementwise.broadcast: """
        add sub mul div rsub multiply divide true_divide floor_divide pow square clip clamp where masked_fill
        relu relu6 leaky_relu elu selu celu gelu silu mish hardtanh hardswish hardsigmoid softplus log_sigmoid
        rrelu threshold hardshrink softshrink copy fill zero bernoulli normal
        absolute negative subtract arctan arcsin arccos arctanh special_expit special_erf isfinite
        greater greater_equal less less_equal not_equal complex polar __and__ __or__ __iand__ __ior__""",
    elementwise.like_first: """
        to _to_copy type_as detach clone lift_fresh dropout feature_dropout alpha_dropout uniform
        feature_alpha_dropout fake_quantize_per_tensor_affine real imag conj
        zeros_like ones_like full_like empty_like rand_like randn_like""",
    elementwise.factory: "zeros ones full empty rand randn new_zeros new_ones new_full new_empty",
    elementwise.ignore: "item is_nonzero _local_scalar_dense equal allclose _assert_async",
    elementwise.reduction: """
        mean sum var std var_mean std_mean amax amin max min norm linalg_vector_norm""",
    elementwise.summary: "prod logsumexp median aminmax argmax argmin any all",
    elementwise.similarity: "cosine_similarity",
    elementwise.along: """
        softmax _softmax log_softmax cumsum cumprod flip roll rot90 sort argsort topk
        fft_fft fft_ifft fft_rfft fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2
        fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_fftshift fft_ifftshift""",
    elementwise.spatial: """
        max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
        adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
        max_pool2d_with_indices max_unpool2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        _upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
        upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
        _upsample_nearest_exact1d _upsample_nearest_exact3d max_unpool3d
        max_pool1d_with_indices max_pool3d_with_indices""",
    elementwise.resample: "grid_sampler torchvision::roi_align torchvision::roi_pool",
    shapes.reshape: "view _unsafe_view reshape view_as reshape_as flatten unflatten squeeze unsqueeze",
    shapes.permute: "permute transpose t movedim moveaxis swapaxes swapdims numpy_T mT",
    shapes.expand: "expand expand_as broadcast_to",
    shapes.repeat: "repeat tile",
    shapes.repeat_each: "repeat_interleave",
    shapes.pixel_shuffle: "pixel_shuffle",
    shapes.pixel_unshuffle: "pixel_unshuffle",
    shapes.channel_shuffle: "channel_shuffle",
    shapes.patches: "im2col",
    shapes.unpatched: "col2im",
    shapes.windows: "unfold",
    shapes.complex_parts: "view_as_real view_as_complex",
    indexing.concatenate: "cat concat concatenate",
    indexing.stack: "stack",
    indexing.split: "chunk split split_with_sizes tensor_split",
    indexing.gate: "glu",
    indexing.take_listed: "index_select",
    indexing.take_each: "gather",
    indexing.take_range: "slice narrow",
    indexing.take_one: "select unbind",
    indexing.take_many: "index",
    indexing.put_many: "index_put",
    indexing.pad: "pad constant_pad_nd",
}
RULES = {name: rule for rule, names in _TABLE.items() for name in names.split()}


def register(*operators: str) -> Callable[[Rule], Rule]:
    """Decorate a rule for these operators, named as `inspect` names them: `relu`, or `mylib::blur`."""

    def registered(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return registered


def rule_for(op: Op) -> Rule:
    default = elementwise.broadcast if torch.Tag.pointwise in op.func.tags else elementwise.unknown
    return RULES.get(op.name, default)


def link(builder: DependencyBuilder, tape: Tape) -> ExecutionPath:
    path = builder.begin(tape)
    for builder.index, builder.op in enumerate(tape.ops):
        rule_for(builder.op)(builder, builder.op)
    for value in tape.outputs:
        builder.freeze(builder[value], "they are outputs of the model")
    for op in filter(partial(_is_dead_end, tape), tape.ops):
        builder.freeze(builder[op.outputs[0]], f"no operator takes the result of {op}")
    return path


def _is_dead_end(tape: Tape, op: Op) -> bool:
    """Its result may have left by a way that a tape does not show: `numpy`, `tolist` or an attribute."""
    if len(op.outputs) != 1 or op.func._schema.is_mutable:
        return False
    return tape.values[op.outputs[0]].live and not tape.is_used(op.outputs[0])

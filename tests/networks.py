"""Small networks for tests: one for each way of using channels, and random compositions of blocks."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import fft, nn
from torch.nn.utils import parametrizations
from torchvision import ops

from secateur.data import Batch


class Net(nn.Module):
    """A module from a function of itself and its input. Tensors become parameters."""

    def __init__(self, run, buffers=(), **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            if name in buffers:
                self.register_buffer(name, part)
            else:
                setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, x):
        return self.run(self, x)


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def between(run, width=16, after=16, **parts):
    """`run` between a convolution `a` of `width` outputs, and a last one `z` of `after` inputs."""
    return Net(lambda m, x: m.z(run(m, m.a(x))), a=conv(3, width), z=conv(after, 4), **parts)


def through(layer, after=16):
    return between(lambda m, x: m.b(x), after=after, b=layer)


def shuffle(x, groups=2):
    n, c, h, w = x.shape
    return x.view(n, groups, c // groups, h, w).transpose(1, 2).reshape(n, c, h, w)


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def image(x):
    return x.transpose(1, 2).unflatten(2, (8, 8))


def _attend(m, x, heads=-1, width=-1, scale=None):
    q, k, v = m.qkv(tokens(x)).unflatten(2, (3, heads, width)).permute(2, 0, 3, 1, 4)
    return image(F.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2))


def _attend_by_hand(m, x, scale):
    q, k, v = (layer(tokens(x)).unflatten(2, (2, -1)).transpose(1, 2) for layer in (m.q, m.k, m.v))
    return image(((q @ k.mT * scale(q)).softmax(-1) @ v).transpose(1, 2).flatten(2))


def _linears(*names):
    return {name: nn.Linear(16, 16) for name in names}


def _two_parts(m, left, right):
    return m.b(left) + m.c(right)


def _written_in_parts(m, x):
    y = m.b(x)
    out = x.new_zeros(len(x), x.shape[1] + y.shape[1], 8, 8)
    out[:, : x.shape[1]] = x
    out[:, x.shape[1] :] = y
    return out


def _standardised(m, x):
    weight = m.b.weight / m.b.weight.std((1, 2, 3), keepdim=True)
    return F.conv2d(x, weight, padding=1, groups=m.b.groups)


def _in_frequency(m, x):
    spectrum = fft.rfft2(x)
    return fft.irfft2(torch.complex(*m.b(torch.cat([spectrum.real, spectrum.imag], 1)).chunk(2, 1)))


def _recurrent(m, x):
    return m.c(image(m.b(tokens(x).transpose(0, 1))[0].transpose(0, 1)))


def _halves():
    return {"b": conv(8, 16), "c": conv(8, 16)}


@dataclass(frozen=True)
class Case:
    build: object
    free: str
    """The layers whose outputs can be cut. `a:8` means only 8 of them."""
    shape: tuple = field(default=(3, 8, 8))

    def example(self, size=2):
        return Batch((torch.randn(size, *self.shape),))


def _in_dimensions(rank):
    layer, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    pool, up = getattr(nn, f"MaxPool{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    parts = lambda: (layer(3, 16, 3), norm(16), pool(2), up(16, 16, 2, 2), layer(16, 4, 1))  # noqa: E731
    return Case(lambda: nn.Sequential(*parts()), "0 3", (3, *[6] * rank))


# fmt: off
CASES = {
    "chunk": Case(lambda: between(lambda m, x: _two_parts(m, *x.chunk(2, 1)), **_halves()), "a b c"),
    "chunks multiplied": Case(lambda: between(lambda m, x: torch.mul(*x.chunk(2, 1)), after=8), "a"),
    "uneven chunks": Case(
        lambda: between(lambda m, x: torch.cat(x.chunk(3, 1)[::-1], 1), width=20, after=20), ""),
    "glu": Case(lambda: through(nn.GLU(1), after=8), "a"),
    "split in halves": Case(
        lambda: between(lambda m, x: _two_parts(m, *x.split(x.shape[1] // 2, 1)), **_halves()), "a b c"),
    "split by constants": Case(
        lambda: between(lambda m, x: _two_parts(m, *x.split([8, 8], 1)), **_halves()), "b c"),
    "split off a constant": Case(
        lambda: between(lambda m, x: _two_parts(m, *x.split([8, x.shape[1] - 8], 1)), **_halves()),
        "a:8 b c"),
    "split as the layers need": Case(
        lambda: between(lambda m, x: _two_parts(m, *x.split([m.b.in_channels, m.c.in_channels], 1)),
                        **_halves()), "a b c"),
    "slices at a constant": Case(
        lambda: between(lambda m, x: _two_parts(m, x[:, :8], x[:, 8:]), **_halves()), "a:8 b c"),
    "slices at the half": Case(
        lambda: between(lambda m, x: _two_parts(m, x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]),
                        **_halves()), "a b c"),
    "slices from the end": Case(
        lambda: between(lambda m, x: _two_parts(m, x[:, :-8], x[:, -8:]), **_halves()), "a:8 b c"),
    "strided slices": Case(
        lambda: between(lambda m, x: _two_parts(m, x[:, ::2], x[:, 1::2]), **_halves()), "b c"),
    "written in parts": Case(lambda: between(_written_in_parts, after=32, b=conv(16, 16)), "a b"),
    "concatenated twice": Case(lambda: between(lambda m, x: torch.cat([x, x.relu(), x], 1), after=48), "a"),
    "concatenated with the input": Case(
        lambda: Net(lambda m, x: m.z(torch.cat([x, m.a(x)], 1)), a=conv(3, 16), z=conv(19, 4)), "a"),
    "shuffle by view": Case(lambda: between(lambda m, x: shuffle(x)), "a"),
    "shuffle operator": Case(lambda: through(nn.ChannelShuffle(4)), "a"),
    "pixel shuffle": Case(lambda: between(lambda m, x: F.pixel_shuffle(x, 2), width=32, after=8), "a"),
    "pixel unshuffle": Case(lambda: through(nn.PixelUnshuffle(2), after=64), "a"),
    "repeats": Case(
        lambda: between(lambda m, x: x.repeat(1, 2, 1, 1).repeat_interleave(2, 1), after=64), "a"),
    "patches": Case(lambda: between(lambda m, x: F.unfold(x, 2).unflatten(2, (7, 7)), after=64), "a"),
    "transposed": Case(lambda: through(nn.ConvTranspose2d(16, 12, 2, 2), after=12), "a b"),
    "transposed and grouped": Case(lambda: through(nn.ConvTranspose2d(16, 24, 2, 2, groups=2), 24), "a b"),
    "transposed and depthwise": Case(lambda: through(nn.ConvTranspose2d(16, 16, 2, 2, groups=16)), "a b"),
    "transposed with a multiplier": Case(
        lambda: through(nn.ConvTranspose2d(16, 32, 2, 2, groups=16), after=32), "a b"),
    "grouped": Case(lambda: through(conv(16, 24, groups=4), after=24), "a b"),
    "grouped with computed weights": Case(lambda: between(_standardised, b=conv(16, 16, groups=2)), "a b"),
    "depthwise": Case(lambda: through(conv(16, 16, groups=16)), "a b"),
    "depthwise with a multiplier": Case(lambda: through(conv(16, 48, groups=16), after=48), "a b"),
    "channels folded into the batch": Case(
        lambda: between(lambda m, x: m.b(x.reshape(-1, 1, 8, 8)).view_as(x), b=conv(1, 1)), "a"),
    "one-channel gate": Case(lambda: between(lambda m, x: x * m.b(x).sigmoid(), b=conv(16, 1)), "a"),
    "one-channel output": Case(lambda: nn.Sequential(conv(3, 16), nn.ReLU(), conv(16, 1)), "0"),
    "1-D": _in_dimensions(1),
    "3-D": _in_dimensions(3),
    "group norm": Case(lambda: through(nn.GroupNorm(4, 16)), "a"),
    "instance norm": Case(lambda: through(nn.InstanceNorm2d(16, affine=True, track_running_stats=True)), "a"),
    "layer norm": Case(lambda: between(lambda m, x: image(m.b(tokens(x))), b=nn.LayerNorm(16)), "a"),
    "layer norm over a whole map": Case(lambda: through(nn.LayerNorm([16, 8, 8])), "a"),
    "rms norm": Case(lambda: between(lambda m, x: image(m.b(tokens(x))), b=nn.RMSNorm(16)), "a"),
    "norm by hand": Case(
        lambda: between(lambda m, x: (x - x.mean(1, True)) / x.std(1, keepdim=True) * m.g,
                        g=torch.randn(16, 1, 1)), "a"),
    "prelu": Case(lambda: through(nn.Sequential(nn.PReLU(16), nn.PReLU())), "a"),
    "layer scale": Case(
        lambda: between(lambda m, x: x + m.b(x) * m.g.view(1, -1, 1, 1), b=conv(16, 16), g=torch.randn(16)),
        "a b"),
    "buffer": Case(lambda: between(lambda m, x: x * m.g, g=torch.randn(16, 1, 1), buffers=["g"]), "a"),
    "class token and positions": Case(
        lambda: between(
            lambda m, x: image((torch.cat([m.t.expand(len(x), -1, -1), tokens(x)], 1) + m.p)[:, 1:]),
            t=torch.randn(1, 1, 16), p=torch.randn(1, 65, 16)), "a"),
    "channels last": Case(
        lambda: between(lambda m, x: m.c(F.gelu(m.b(x.permute(0, 2, 3, 1)))).movedim(-1, 1),
                        **_linears("b", "c")), "a b c"),
    "bare matrix": Case(lambda: between(lambda m, x: image(tokens(x) @ m.w), w=torch.randn(16, 16)), "a w"),
    "einsum": Case(
        lambda: between(lambda m, x: torch.einsum("...chw,c->...chw", x, m.g), g=torch.randn(16)), "a"),
    "flatten": Case(
        lambda: Net(lambda m, x: m.z(m.a(x).view(len(x), -1)), a=conv(3, 16), z=nn.Linear(1024, 4)), "a"),
    "flatten channels last": Case(
        lambda: Net(lambda m, x: m.z(m.a(x).movedim(1, -1).flatten(1)), a=conv(3, 16), z=nn.Linear(1024, 4)),
        "a"),
    "unflatten": Case(
        lambda: Net(lambda m, x: m.z(m.a(x).view(len(x), -1, 4, 4)), a=nn.Linear(8, 256), z=conv(16, 4)),
        "a", (8,)),
    "shared layer": Case(lambda: between(lambda m, x: m.b(m.b(x).relu()), b=conv(16, 16)), "a b"),
    "shared head": Case(
        lambda: Net(lambda m, x: m.z(m.a(x)) * m.z(m.b(x)), a=conv(3, 16), b=conv(3, 16), z=conv(16, 4)),
        "a b"),
    "tied weights": Case(lambda: between(lambda m, x: F.conv_transpose2d(m.b(x).relu(), m.b.weight),
                                         b=conv(16, 24)), "a b"),
    "weight norm": Case(lambda: through(parametrizations.weight_norm(conv(16, 16))), "a b"),
    "spectral norm": Case(lambda: through(parametrizations.spectral_norm(conv(16, 16))), "a b"),
    "frozen parameters": Case(lambda: through(conv(16, 16).requires_grad_(False)), "a b"),
    "zero-padded shortcut": Case(
        lambda: between(lambda m, x: m.b(x) + F.pad(x, (0, 0, 0, 0, 4, 4)), after=24, b=conv(16, 24)),
        "a b:16"),
    "shortcut padded by cat": Case(
        lambda: between(lambda m, x: m.b(x) + torch.cat([x, torch.zeros_like(x)], 1), after=32,
                        b=conv(16, 32)), "a b"),
    "attention with a free head count": Case(
        lambda: between(lambda m, x: _attend(m, x, width=4), qkv=nn.Linear(16, 48)), "a qkv"),
    "attention with a free head width": Case(
        lambda: between(lambda m, x: _attend(m, x, heads=2, scale=0.3), qkv=nn.Linear(16, 48)), "a qkv"),
    "attention that scales by the head width": Case(
        lambda: between(lambda m, x: _attend(m, x, heads=2), qkv=nn.Linear(16, 48)), "a"),
    "attention by hand": Case(
        lambda: between(lambda m, x: _attend_by_hand(m, x, lambda q: 0.3), **_linears(*"qkv")), "a q k v"),
    "attention by hand that scales by the head width": Case(
        lambda: between(lambda m, x: _attend_by_hand(m, x, lambda q: q.shape[-1] ** -0.5),
                        **_linears(*"qkv")), "a v"),
    "transformer layer": Case(
        lambda: between(lambda m, x: image(m.b(tokens(x))),
                        b=nn.TransformerEncoderLayer(16, 2, 256, batch_first=True)), "b.linear1"),
    "deformable": Case(
        lambda: between(lambda m, x: m.b(x, m.c(x)), b=ops.DeformConv2d(16, 16, 3, padding=1),
                        c=conv(16, 36)), "a b"),
    "pooled regions": Case(
        lambda: between(lambda m, x: ops.roi_pool(x, [torch.tensor([[0.0, 0, 5, 5]])] * len(x), 4)), "a"),
    "patches put back": Case(lambda: between(lambda m, x: F.fold(F.unfold(x, 3), 8, 3)), "a"),
    "filter in frequency": Case(
        lambda: between(lambda m, x: fft.irfft2(fft.rfft2(x) * torch.view_as_complex(m.w)),
                        w=torch.randn(16, 8, 5, 2)), "a"),
    "convolution in frequency": Case(lambda: between(_in_frequency, b=conv(32, 32, 1)), "a b"),
    "cosine similarity": Case(
        lambda: between(lambda m, x: x * F.cosine_similarity(x, m.b(x))[:, None], b=conv(16, 16)), "a b"),
    "best positions": Case(lambda: between(lambda m, x: x.gather(3, x.topk(4, 3).indices)), "a"),
    "summary of positions": Case(lambda: between(lambda m, x: x - x.logsumexp(3, True)), "a"),
    "best channels": Case(lambda: between(lambda m, x: x.topk(4, 1).values, after=4), ""),
    "summary of channels": Case(lambda: between(lambda m, x: x - x.logsumexp(1, True)), ""),
    "transform of channels": Case(lambda: between(lambda m, x: fft.fft(x, dim=1).real), ""),
    "lstm": Case(lambda: between(_recurrent, b=nn.LSTM(16, 8, 2, bidirectional=True), c=conv(16, 16)),
                 "a c " + " ".join(f"b.{x}" for x in nn.LSTM(1, 1, 2, False, False, 0, True).state_dict())),
    "gru": Case(lambda: between(_recurrent, b=nn.GRU(16, 16), c=conv(16, 16)),
                "a c b.weight_ih_l0 b.weight_hh_l0"),
    "channel softmax": Case(lambda: through(nn.Softmax(1)), ""),
    "convolution across channels": Case(
        lambda: between(lambda m, x: x * m.b(x.mean((2, 3))[:, None])[:, 0, :, None, None],
                        b=nn.Conv1d(1, 1, 3, padding=1)), ""),
    "local response norm": Case(lambda: through(nn.LocalResponseNorm(3)), ""),
    "rolled channels": Case(lambda: between(lambda m, x: x + x.roll(1, 1)), ""),
    "one channel picked": Case(lambda: between(lambda m, x: x * x[:, 3, None]), ""),
}
# fmt: on


def _unit(inputs, outputs, kernel=3, **options):
    return nn.Sequential(conv(inputs, outputs, kernel, **options), nn.BatchNorm2d(outputs), nn.ReLU(True))


def _residual(width, other):
    return Net(lambda m, x: m.b(m.a(x)).add_(x), a=_unit(width, other), b=conv(other, width)), width


def _dense(width, other):
    return Net(lambda m, x: torch.cat([x, m.a(x)], 1), a=_unit(width, other)), width + other


def _excited(width, other):
    def run(m, x):
        return x * m.b(m.a(x.mean((2, 3))).relu()).sigmoid().view(*x.shape[:2], 1, 1)

    return Net(run, a=nn.Linear(width, other), b=nn.Linear(other, width)), width


def _partial(width, other):
    def run(m, x):
        left, right = x.chunk(2, 1)
        return torch.cat([left, right, m.a(right)], 1)

    return Net(run, a=_unit(width // 2, other)), width + other


def _crossed(width, other):
    def run(m, x):
        return torch.cat([x, m.a(x)], 1) + torch.cat([m.b(x), x], 1)

    return Net(run, a=conv(width, other), b=conv(width, other)), width + other


def _sliced(width, other):
    return Net(lambda m, x: torch.cat([m.a(x[:, :4]), x[:, 4:]], 1), a=conv(4, other)), width - 4 + other


def _shuffled_in_space(width, other):
    parts = nn.PixelUnshuffle(2), conv(4 * width, 4 * other, 1), nn.PixelShuffle(2)
    return nn.Sequential(*parts), other


def _channels_last(width, other):
    return Net(lambda m, x: m.a(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), a=nn.Linear(width, other)), other


BLOCKS = {
    "plain": lambda width, other: (_unit(width, other), other),
    "grouped": lambda width, other: (_unit(width, other, groups=2), other),
    "depthwise": lambda width, other: (_unit(width, width, groups=width), width),
    "multiplied": lambda width, other: (_unit(width, 2 * width, groups=width), 2 * width),
    "transposed": lambda width, other: (nn.ConvTranspose2d(width, other, 3, padding=1, groups=2), other),
    "doubled": lambda width, other: (Net(lambda m, x: torch.cat([x, -x], 1).relu()), 2 * width),
    "shuffled": lambda width, other: (Net(lambda m, x: shuffle(x)), width),
    "padded": lambda width, other: (nn.ConstantPad3d((0, 0, 0, 0, 2, 2), 0), width + 4),
    "prelu": lambda width, other: (nn.PReLU(width), width),
    "group norm": lambda width, other: (nn.GroupNorm(2, width), width),
    "residual": _residual,
    "dense": _dense,
    "excited": _excited,
    "partial": _partial,
    "crossed": _crossed,
    "sliced": _sliced,
    "pixel shuffled": _shuffled_in_space,
    "channels last": _channels_last,
}
_WIDTHS = st.sampled_from([8, 12, 16, 24])
recipes = st.tuples(
    _WIDTHS,
    st.lists(st.tuples(st.sampled_from(list(BLOCKS)), _WIDTHS), min_size=1, max_size=5),
    st.booleans(),
)


def composed(recipe):
    """A classifier of 4×4 images."""
    width, blocks, pooled = recipe
    layers = [_unit(3, width)]
    for name, other in blocks:
        block, width = BLOCKS[name](width, other)
        layers.append(block)
    side = 1 if pooled else 2
    head = nn.AdaptiveAvgPool2d(side), nn.Flatten(), nn.Linear(width * side**2, 8), nn.ReLU(), nn.Linear(8, 5)
    return nn.Sequential(*layers, *head).eval()

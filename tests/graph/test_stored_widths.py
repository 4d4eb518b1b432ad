import json

import pytest
import timm
import torch
from torch import nn

import secateur
from secateur.data import Batch
from secateur.graph import trace
from secateur.graph.attention import NarrowAttention, open_attention
from secateur.graph.copies import copy_of
from secateur.graph.record import record

pytestmark = pytest.mark.usefixtures("brief_timing")


class Distilling(nn.Module):
    """As in IMDN: one pair of numbers splits two maps."""

    def __init__(self):
        super().__init__()
        self.kept, self.passed, self.shift, self.num_classes = 8, 24, 8, 8
        self.first, self.second, self.head = nn.Conv2d(3, 32, 1), nn.Conv2d(24, 32, 1), nn.Conv2d(40, 8, 1)

    def forward(self, x):
        one, rest = self.first(x).relu().split((self.kept, self.passed), 1)
        two, rest = self.second(rest).relu().split((self.kept, self.passed), 1)
        return self.head(torch.cat([one, two, rest], 1).roll(self.shift, 3))


def pruned(model, size=32, **options):
    return secateur.prune(model.eval(), torch.randn(40, 3, size, size), keep_macs=0.5, round_to=1, **options)


def test_split_sizes_follow_the_cut_and_other_numbers_do_not(tmp_path):
    result, images = pruned(Distilling(), 12), torch.randn(2, 3, 12, 12)
    small = result.model
    assert small.kept + small.passed == small.first.out_channels == small.second.out_channels < 32
    assert (small.shift, small.num_classes) == (8, 8)
    result.save(tmp_path / "out")
    assert torch.equal(secateur.load(tmp_path / "out", Distilling())(images), small(images))


@pytest.mark.parametrize(
    "entry",
    [["", ["passed"], 25], ["", ["training"], 1], ["nowhere", ["kept"], 1], ["", [], 1], ["", "kept", 1]],
)
def test_a_plan_can_only_make_a_number_smaller(tmp_path, entry):
    pruned(Distilling(), 12, method="l1").save(tmp_path / "out")
    plan = json.loads((file := tmp_path / "out" / "plan.json").read_text())
    plan["cuts"][0]["widths"] = [entry]
    file.write_text(json.dumps(plan))
    with pytest.raises(secateur.SecateurError, match=r"does not fit|each of widths"):
        secateur.load(tmp_path / "out", Distilling())


def test_a_whole_head_goes_with_no_change_to_the_others():
    model = timm.models.VisionTransformer(16, 8, embed_dim=32, depth=1, num_heads=4, num_classes=5).eval()
    graph = trace(model, example := Batch((torch.randn(2, 3, 16, 16),)))
    (heads,) = (group for group in graph.groups if group.name.endswith("qkv"))
    with torch.no_grad():
        model.blocks[0].attn.proj.weight[:, 8:16] = 0
    small = graph.sliced(model, {heads: [0, 2, 3]})
    assert small.blocks[0].attn.num_heads == 3
    torch.testing.assert_close(example.run(small), example.run(model))


def test_a_list_of_splits_is_freed():
    model = nn.Sequential(
        nn.Conv2d(3, 24, 1), timm.layers.MixedConv2d(24, 24, [3, 5, 7], depthwise=True), nn.Conv2d(24, 4, 1)
    )
    small = pruned(model, 8).model
    assert sum(small[1].splits) == small[0].out_channels == small[1].in_channels < 24


def test_timms_later_calls_see_the_new_widths():
    small = pruned(timm.create_model("test_resnet"), method="l1").model
    features = small.forward_features(images := torch.randn(2, 3, 32, 32))
    assert small.num_features == small.feature_info[-1]["num_chs"] == features.shape[1] < 96
    small.reset_classifier(3)
    assert small(images).shape == (2, 3)


def test_a_pruned_block_can_be_reparameterised():
    block = timm.models.byobnet.MobileOneBlock
    model = nn.Sequential(
        nn.Conv2d(3, 32, 1), block(32, 32, group_size=1), block(32, 32, 1), nn.Conv2d(32, 4, 1)
    )
    small, images = pruned(model, 8).model, torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(
        timm.utils.reparameterize_model(small)(images), small(images), atol=1e-4, rtol=0
    )


class Reader(nn.Module):
    def __init__(self, kind, by_state, **options):
        super().__init__()
        self.rnn, self.by_state = kind(6, 16, batch_first=True, **options), by_state
        self.head = nn.Linear(16 if by_state else 16 * (1 + self.rnn.bidirectional), 3)

    def forward(self, x):
        output, state = self.rnn(x)
        return self.head((state[0] if isinstance(state, tuple) else state)[-1] if self.by_state else output)


def twinned(model):
    """Every second output of each layer but the last repeats the one before."""
    with torch.no_grad():
        for tensor in list(model.parameters())[:-2]:
            tensor[1::2] = tensor[::2]
    return model.eval()


def error(model, small, x):
    wanted = model(x)
    return ((small(x) - wanted).norm() / (wanted - wanted.mean(0)).norm()).item()


@pytest.mark.parametrize(
    ("kind", "by_state", "options"),
    [
        (nn.LSTM, False, {"bidirectional": True, "num_layers": 2}),
        (nn.GRU, True, {"num_layers": 2, "dropout": 0.1}),
        (nn.RNN, False, {"bias": False}),
    ],
)
def test_recurrent_layers_lose_their_twins_for_nothing(kind, by_state, options):
    model, x = twinned(Reader(kind, by_state, **options)), torch.randn(8, 5, 6)
    torch.testing.assert_close(record(model, Batch((x,))).returned, model(x))
    small = secateur.prune(model, torch.randn(1024, 7, 6), keep_macs=0.6, round_to=1).model
    assert type(small.rnn) is kind
    assert small.rnn.hidden_size < 16
    assert error(model, small, x) < 0.02


@pytest.mark.parametrize("options", [{}, {"batch_first": True}, {"kdim": 6, "vdim": 6, "bias": False}])
def test_opened_attention_is_pytorchs(options):
    theirs = nn.MultiheadAttention(8, 2, **options).eval()
    ours, query, key = open_attention(copy_of(theirs)), torch.randn(4, 4, 8), torch.randn(4, 4, theirs.kdim)
    masks = {"key_padding_mask": torch.eye(4).bool(), "attn_mask": torch.rand(8, 4, 4) > 2}
    assert type(ours) is NarrowAttention
    torch.testing.assert_close(ours(query, key, key, **masks), theirs(query, key, key, **masks))
    torch.testing.assert_close(ours(query[0], key[0], key[0]), theirs(query[0], key[0], key[0]))


def test_attention_is_pruned_inside_and_changes_class_only_then(tmp_path):
    def build():
        return nn.Sequential(
            nn.Linear(6, 32), nn.TransformerEncoderLayer(32, 4, 32, 0, batch_first=True), nn.Linear(32, 3)
        )

    model, data, x = twinned(build()), torch.randn(256, 8, 6), torch.randn(8, 12, 6)
    result = secateur.prune(model, data, keep_macs=0.75)
    result.save(tmp_path / "out")
    assert len(result.model[1].self_attn.in_proj_weight) < 96
    with torch.no_grad():
        assert error(model, secateur.load(tmp_path / "out", build()), x) < 0.03
    whole = secateur.prune(model, data, keep_macs=0.95, ignore=["0", "1.self_attn"]).model
    assert type(whole[1].self_attn) is nn.MultiheadAttention


def test_a_group_norm_does_not_hide_twins():
    layers = (nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, 4, 1))
    model = twinned(nn.Sequential(*layers))
    assert error(model, pruned(model, 8).model, torch.randn(8, 3, 8, 8)) < 0.01


def test_the_embedding_of_a_masked_encoder_can_be_cut():
    class Masked(nn.TransformerEncoder):
        def forward(self, x):
            return super().forward(x, src_key_padding_mask=torch.arange(6).expand(len(x), -1) > 4)

    encoder = Masked(nn.TransformerEncoderLayer(32, 4, 32, batch_first=True), 1)
    small = secateur.prune(
        nn.Sequential(nn.Linear(8, 32), encoder, nn.Linear(32, 4)), torch.randn(64, 6, 8), keep_macs=0.1
    ).model
    assert small[1].layers[0].self_attn.embed_dim == small[0].out_features < 32


def test_a_headless_model_keeps_its_number_of_features_and_can_become_a_classifier():
    small = pruned(timm.create_model("test_resnet", num_classes=0), method="l1").model
    assert small.num_features == 96
    small.reset_classifier(5)
    assert "agreement" in pruned(small, method="l1").report["quality"]

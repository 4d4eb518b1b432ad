import pytest
import safetensors.torch
import torch

import secateur
from secateur import SecateurError, storage


@pytest.fixture
def folder(tmp_path):
    storage.save(secateur.build("cifar:resnet20", pretrained=False), tmp_path / "model")
    return tmp_path / "model"


def test_one_flipped_bit_is_refused(folder):
    content = bytearray((file := folder / "weights.safetensors").read_bytes())
    content[-1000] ^= 1
    file.write_bytes(content)
    for use in (lambda: secateur.load(folder), lambda: secateur.build("cifar:resnet20", weights=file)):
        with pytest.raises(SecateurError, match="damaged, as the weights do not match the checksum"):
            use()


def test_opening_weights_leaves_the_random_state_alone(folder):
    before = torch.get_rng_state()
    secateur.load(folder)
    secateur.build("cifar:resnet20", weights=folder / "weights.safetensors")
    assert torch.equal(torch.get_rng_state(), before)


def test_weights_of_ones_own_may_replace_the_file(folder):
    other = secateur.build("cifar:resnet20", pretrained=False).state_dict()
    safetensors.torch.save_file(other, folder / "weights.safetensors")
    torch.testing.assert_close(secateur.load(folder).state_dict(), other, atol=0, rtol=0)

import pytest
import torch
from torch import nn

from secateur.models.blank import BlankWeights


@pytest.mark.parametrize("draw", [nn.init.kaiming_normal_, nn.init.kaiming_uniform_, nn.init.trunc_normal_])
def test_parameters_are_not_drawn_but_other_tensors_are(draw):
    with BlankWeights():
        parameter, other = draw(nn.Parameter(torch.ones(4, 4))), draw(torch.zeros(4, 4))
    assert not parameter.any()
    assert other.all()

"""An executable as a module, so that whatever scores a model can score the file."""

from typing import Any

import torch
from torch import nn

from secateur.backends import Executable, Runtime
from secateur.data import tensors_in, with_tensors
from secateur.graph import evaluating


class Deployed(nn.Module):
    """It takes tensors on `device`, and gives outputs of the model's own types."""

    def __init__(self, executable: Executable, runtime: Runtime, device: torch.device) -> None:
        super().__init__()
        flat = executable.flat
        self.register_buffer("place", torch.empty(0, device=device))
        self._function = runtime.backend.function(executable, torch.device(runtime.device))
        with evaluating(flat):
            self._like = flat.example.copy().to(torch.device("cpu"), flat.dtype).run(flat.model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = tensors_in((args, kwargs))
        return with_tensors(self._like, (x.to(inputs[0].device) for x in tensors_in(self._function(*inputs))))

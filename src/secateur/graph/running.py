"""Running a model the fast way, and leaving it as it was found."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from secateur.data import Batch
from secateur.errors import SecateurError, first_line
from secateur.graph.modes import set_mode
from secateur.graph.plain import forgetting

# The most input elements, and samples. On a CPU, larger maps fall out of the cache and cause page faults.
_CPU_PASS = 8 * 3 * 224 * 224, 64
_ACCELERATOR_PASS = 64 * 3 * 224 * 224, 256


@dataclass(frozen=True)
class Placement:
    """How a model takes its inputs. Convolutions follow their input's layout, so weights stay put."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    @classmethod
    def of(cls, model: Callable[..., Any]) -> Placement:
        if not isinstance(model, nn.Module):
            return cls(torch.device("cpu"))
        floats = (x for x in chain(model.parameters(), model.buffers()) if x.is_floating_point())
        first = next(floats, torch.empty(0))
        return cls(first.device, first.dtype)

    def fastest(self, attempt: Callable[[Placement], Any]) -> Placement:
        """Channels-last, unless the attempt shows that the model's own `.view` rejects it."""
        faster = replace(self, channels_last=True)
        try:
            attempt(faster)
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
            return self
        return faster

    def move(self, batch: Batch) -> Batch:
        return batch.to(self.device, self.dtype)

    def lay_out(self, batch: Batch) -> Batch:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return batch.map_inputs(lambda x: x.to(memory_format=layout) if x.ndim == 4 else x)

    def __call__(self, batch: Batch) -> Batch:
        return self.lay_out(self.move(batch))

    def pass_size(self, example: Batch) -> int:
        """The batch size for forward passes over inputs like these."""
        room, most = _CPU_PASS if self.device.type == "cpu" else _ACCELERATOR_PASS
        return max(1, min(most, room // elements_per_sample(example)))

    @property
    def has_fast_bfloat16(self) -> bool:
        if self.device.type == "cuda":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return self.device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def elements_per_sample(batch: Batch) -> int:
    return max(1, sum(x.numel() for x in batch.inputs) // batch.size)


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def evaluating(model: Callable[..., Any]) -> Iterator[None]:
    """Eval mode, no gradients and no autocast. Each module's own mode comes back afterwards."""
    with ExitStack() as stack:
        if isinstance(model, nn.Module):
            stack.enter_context(forgetting(model))
            set_mode(model, training=False)
        with torch.no_grad(), torch.autocast(Placement.of(model).device.type, enabled=False):
            yield


@contextmanager
def buffers_restored(model: nn.Module) -> Iterator[None]:
    saved = [buffer.clone() for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, value in zip(model.buffers(), saved, strict=True):
            buffer.copy_(value)


def try_out(model: Callable[..., Any], example: Batch, data_name: str) -> Any:
    """The model's output, or one line on why these inputs do not suit it."""
    try:
        with evaluating(model):
            return Placement.of(model)(example).run(model)
    except (RuntimeError, TypeError, AssertionError, ValueError) as error:
        raise SecateurError(f"the model does not run on {data_name}: {first_line(error)}") from error

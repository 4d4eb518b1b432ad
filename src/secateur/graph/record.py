"""Record a real forward pass."""

import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from secateur.data import Batch, tensors_in
from secateur.graph import recurrent
from secateur.graph.attributes import numbers_of
from secateur.graph.copies import copy_of, named_tensors
from secateur.graph.modes import set_mode
from secateur.graph.tape import Call, Op, Ref, Tape, Value, execute, operator_name, picked
from secateur.randomness import generators_restored, reseed

ForcedBranch = tuple[int, Any] | None

_OWN_FILES = tuple(f"{Path(file).parent.as_posix()}/" for file in (torch.__file__, __file__))
_RANKINGS = {"topk", "sort", "max", "min"}
_SIZED_BY_DATA = {"nonzero", "nonzero_numpy", "argwhere", "torchvision::nms", "_unique2"}


def record(
    model: nn.Module,
    batch: Batch,
    *,
    training: bool = False,
    script: Tape | None = None,
    forced_branch: ForcedBranch = None,
    reads: bool = False,
) -> Tape:
    """Run `model` and leave it as it was. An exception ends the tape, as its `failure`.

    The pass repeats the decisions of `script`, except that `forced_branch` gives one operator another result.
    """
    shared = model.parameters() if training else named_tensors(model).values()
    twin = set_mode(copy_of(model, {id(tensor): tensor for tensor in shared}), training=training)
    for module in twin.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):  # it cannot train on a lone sample
            module.training = False
    batch = batch.map_inputs(torch.clone)
    recorder = _Recorder(twin, batch, script, forced_branch)
    tape = recorder.tape
    tape.training = training
    try:
        with _repeatable(), _watching_reads(twin, tape) if reads else nullcontext(), recorder:
            tape.returned = batch.run(twin)
        tape.outputs = [recorder.number(tensor) for tensor in tensors_in(tape.returned)]
    except Exception as error:
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        tape.failure = (recorder.running + _source(frames), error.with_traceback(None))
    if not tape.dynamic:
        for op in tape.ops:
            op.decision = None
    return tape


@contextmanager
def _repeatable() -> Iterator[None]:
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        # In inference mode the dispatcher shows `conv2d` and `linear` whole, not the kernels behind them.
        with generators_restored(), torch.inference_mode(), warnings.catch_warnings(action="ignore"):
            reseed(0)
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def _watching_reads(model: nn.Module, tape: Tape) -> AbstractContextManager[Any]:
    watched = {(id(x), keys[0]): name for name, x in model.named_modules() for keys in numbers_of(x)}

    def read(module: nn.Module, attribute: str) -> Any:
        if (name := watched.get((id(module), attribute))) is not None:
            tape.reads.append((len(tape.ops), name, attribute))
        return object.__getattribute__(module, attribute)

    return patch.object(nn.Module, "__getattribute__", read) if watched else nullcontext()


class _Recorder(TorchDispatchMode):
    def __init__(
        self, model: nn.Module, batch: Batch, script: Tape | None, forced_branch: ForcedBranch
    ) -> None:
        super().__init__()
        self.tape = Tape()
        self.running = ""
        self._script, self._forced_branch = script.ops if script else [], forced_branch
        self._numbers = WeakIdKeyDictionary()
        self._names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        self.tape.inputs = [self._add(tensor, live=True) for tensor in batch.inputs]
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                self._watch(name, module)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that would skip it imports dynamo, which takes seconds

    def number(self, tensor: torch.Tensor) -> int:
        if tensor not in self._numbers:
            self._add(tensor, name=self._names.get(id(tensor)), constant=tensor)
        return self._numbers[tensor]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = {arg.name: given for arg, given in zip(func._schema.arguments, args, strict=False)}
        arguments |= kwargs or {}
        name = operator_name(func)
        if recurrent.has_parts(func, arguments):
            return recurrent.in_parts(
                lambda part, *given: self.__torch_dispatch__(part, (), given), name, **arguments
            )
        if torch.Tag.nondeterministic_seeded in func.tags:  # a draw must not depend on earlier draws' sizes
            torch.default_generator.manual_seed(len(self.tape.ops))
        self.running = f"{name} at "
        result = execute(func, arguments)
        self.running = ""
        if _changes_nothing(name, arguments, result):
            self._numbers[result] = self.number(args[0])
            return result
        op = Op(func, {key: self._referred(given) for key, given in arguments.items()}, [], _caller())
        live = any(self.tape.values[self.tape.base_of(v)].live for v in op.inputs)
        if live and name in _RANKINGS and isinstance(result, tuple):
            indices = op.decision = self._decided(op, arguments, result[1])
            result = (picked(args[0], indices, op["dim"]), indices)
        elif live and not any(x.is_floating_point() or x.is_complex() for x in tensors_in(result)):
            result = op.decision = self._decided(op, arguments, result)
        base = None
        if op.inputs and any(returned.alias_info for returned in func._schema.returns):
            base = self.tape.base_of((op.written or op.inputs)[0])
            self.tape.values[base].live |= live  # a write through a view reaches the whole tensor
        op.outputs = [self._add(tensor, live=live, base=base) for tensor in tensors_in(result)]
        if live and name in ("index", "masked_select"):
            self.tape.dynamic |= any(x.dtype == torch.bool for x in tensors_in(args[1]))
        self.tape.ops.append(op)
        return result

    def _decided(self, op: Op, arguments: dict[str, Any], result: Any) -> Any:
        """The result of an operator that turns data into a number, a mask or indices."""
        index = len(self.tape.ops)
        steers = (
            not tensors_in(result)
            or op.name in _SIZED_BY_DATA
            or (op.name == "where" and len(arguments) == 1)
        )
        self.tape.dynamic |= steers
        if self._forced_branch and index == self._forced_branch[0]:
            return self._forced_branch[1]
        if index >= len(self._script) or self._script[index].func is not op.func:
            return result
        scripted = self._script[index].decision
        fits = [x.shape for x in tensors_in(scripted)] == [x.shape for x in tensors_in(result)]
        if scripted is None or not (steers or fits) or any(r.alias_info for r in op.func._schema.returns):
            return result
        return scripted.clone() if isinstance(scripted, torch.Tensor) else scripted

    def _referred(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._referred(item) for item in given]
        return Ref(self.number(given)) if isinstance(given, torch.Tensor) else given

    def _add(self, tensor: torch.Tensor, **facts: Any) -> int:
        self._numbers[tensor] = len(self.tape.values)
        self.tape.values.append(Value(tuple(tensor.shape), tensor.dtype, **facts))
        return self._numbers[tensor]

    def _watch(self, name: str, module: nn.Module) -> None:
        started: list[tuple[int, list[int]]] = []

        def before(_: nn.Module, args: Any, kwargs: Any) -> None:
            alone = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
            started.append((len(self.tape.ops), [self.number(args[0])] if alone else []))

        def after(_: nn.Module, args: Any, output: Any) -> None:
            start, inputs = started.pop()
            returned = self.number(output) if isinstance(output, torch.Tensor) else None
            self.tape.calls.append(Call(name, range(start, len(self.tape.ops)), inputs, returned))

        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(after)


def _changes_nothing(name: str, arguments: dict[str, Any], result: Any) -> bool:
    """Python skips some of these calls, depending on sizes. Without them, a cut model's tape lines up."""
    if name == "slice":
        return result.shape == arguments["self"].shape
    if name in ("to", "type_as"):
        given = arguments["self"]
        return (result.dtype, result.device) == (given.dtype, given.device) and not arguments.get("copy")
    return name in ("alias", "contiguous") or ("dropout" in name and arguments.get("train") is False)


def _caller() -> str:
    return _source(traceback.walk_stack(sys._getframe(2)))


def _source(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost line of the model's own code, and the line within torch that it led to."""
    within = ""
    for frame, line in frames:
        file = frame.f_code.co_filename.replace("\\", "/")
        place = f"{'/'.join(file.rsplit('/', 2)[-2:])}:{line}"
        if frame.f_code is Batch.run.__code__:
            break
        if not file.startswith(_OWN_FILES):
            return f"{place} (in {within})" if within else place
        if not within and "/nn/" in file and not file.endswith("module.py"):
            within = place
    return within or "the model's forward"

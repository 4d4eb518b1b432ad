"""A command's task, and the preprocessing that it calls for."""

from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from secateur.cli import flags
from secateur.data.images import Preprocessing
from secateur.data.images.preprocessing import LETTERBOX_GREY
from secateur.errors import SecateurError
from secateur.models.factory import defined_in, is_factory
from secateur.tasks import Detection, Restoration, Task, task_named
from secateur.tasks.detection.decoders import DECODERS


def named_task(name: str, options: flags.Model, preprocessing: Preprocessing) -> Task:
    task = task_named(name)
    if isinstance(task, Restoration):
        mean, std = fmean(preprocessing.mean), fmean(preprocessing.std)
        return Restoration((-mean / std, (1 - mean) / std))
    if isinstance(task, Detection):
        return _detection(options) or task
    if options.decode:
        raise SecateurError(f"--decode goes with detection, not {name}")
    return task


def _detection(options: flags.Model) -> Detection | None:
    """By default, with the `decode` that stands beside the model's factory."""
    if options.decode in DECODERS:
        return Detection(options.decode)
    if options.decode:
        if not is_factory(options.decode):
            raise SecateurError(f"--decode takes FILE.py:NAME, or one of {', '.join(DECODERS)}")
        with defined_in(options.decode) as decode:
            return Detection(decode)
    if is_factory(factory := options.factory or options.name):
        with suppress(SecateurError), defined_in(f"{factory.rpartition(':')[0]}:decode") as decode:
            return Detection(decode)
    return None


def suited(preprocessing: Preprocessing, task: Task, options: flags.Model) -> Preprocessing:
    """A centre crop would lose objects, and resizing would change what there is to restore."""
    if isinstance(task, Restoration):
        return replace(preprocessing, native=True)
    if not isinstance(task, Detection) or preprocessing.squash or preprocessing.pad or options.pad is False:
        return preprocessing
    if isinstance(task.decode, str) and DECODERS[task.decode].in_shares and options.pad is None:
        return replace(preprocessing, squash=True)  # DETR has only seen padding that a mask hides
    grey = None if any(preprocessing.mean) else LETTERBOX_GREY
    return replace(preprocessing, pad=True, fill=grey if options.fill is None else options.fill)

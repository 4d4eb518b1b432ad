"""A model's history, and its form as plain data: the plan."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from secateur.graph.plain import unwrapped
from secateur.models import Origin, host_of
from secateur.transforms import Plan, Resize
from secateur.transforms.base import require, require_fields

FORMAT = 2
MAX_CUTS = 1000

_ATTRIBUTE = "_secateur_plan"


@dataclass(frozen=True)
class Lineage:
    origin: Origin | None = None
    """How to build the full-size model. A user's own has none."""
    plans: list[Plan] = field(default_factory=list)
    """Each one indexes the tensors that the one before left."""

    @property
    def resize(self) -> Resize:
        """The input's size, if a plan has made that smaller."""
        return next((plan[Resize] for plan in reversed(self.plans) if plan[Resize].size), Resize())

    def then(self, plan: Plan) -> Lineage:
        return Lineage(self.origin and self.origin.resized(plan[Resize].size), [*self.plans, plan])

    def to_json(self) -> dict[str, Any]:
        origin = self.origin and self.origin.to_json()
        return {"format": FORMAT, "origin": origin, "cuts": [plan.to_json() for plan in self.plans]}

    @classmethod
    def from_json(cls, plan: Any) -> Lineage:
        version: Any = plan.get("format") if isinstance(plan, dict) else None
        require(type(version) is int and version >= 1, "not a Secateur plan")
        require(version <= FORMAT, f"format {version} is newer than this release reads; upgrade Secateur")
        require_fields(plan, "the plan", format=int, origin=dict | None, cuts=list)
        require(len(plan["cuts"]) <= MAX_CUTS, f"a plan holds at most {MAX_CUTS} cuts")
        origin = None if plan["origin"] is None else Origin.from_json(plan["origin"])
        return cls(origin, [Plan.from_json(cut) for cut in plan["cuts"]])


def lineage_of(model: nn.Module) -> Lineage:
    """The model's history, which is empty if Secateur has not met it."""
    plan = vars(unwrapped((host := host_of(model)).network)).get(_ATTRIBUTE)
    return Lineage(host.origin()) if plan is None else Lineage.from_json(plan)


def set_lineage(model: nn.Module, lineage: Lineage) -> None:
    """Keep the history on the model as plain data, so that it still pickles without Secateur."""
    vars(unwrapped(model))[_ATTRIBUTE] = lineage.to_json()

"""What the user asked for."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from numbers import Real

from secateur.errors import SecateurError

Amount = float | str
Allow = str | Iterable[str] | None
FREEDOMS = ("blocks", "factors", "resolution")
SIZES = ("keep_macs", "keep_params", "keep_channels")

_AMOUNT = re.compile(r"(\d{1,3}(?:,\d{3})+|\d*\.?\d+(?:e[+-]?\d+)?)\s*([%kmgbx×]?)")
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "b": 1e9}


@dataclass(frozen=True)
class Budget:
    kind: str
    """The keyword that set it."""
    amount: float
    is_share: bool = False

    def limit(self, whole: float) -> float:
        return self.amount * whole if self.is_share else self.amount

    def __str__(self) -> str:
        return f"{self.kind} {100 * self.amount:g}%" if self.is_share else f"{self.kind} {self.amount:,.10g}"


def one_budget(**given: Amount | None) -> Budget:
    chosen = {kind: amount for kind, amount in given.items() if amount is not None}
    if len(chosen) != 1:
        raise SecateurError(
            f"give exactly one budget of {', '.join(given)}; got {', '.join(chosen) or 'none'}"
        )
    return parse_budget(*chosen.popitem())


def parse_budget(kind: str, amount: Amount) -> Budget:
    number, suffix = _split(kind, amount)
    if kind == "speedup":
        if suffix not in ("", "x", "×") or number <= 1:
            raise SecateurError(f"speedup must be a ratio above 1, such as 1.5, not {amount!r}")
        return Budget(kind, number)
    if kind == "max_drop":
        if suffix not in ("", "%"):
            raise SecateurError(f"max_drop must be a number of points, such as 0.5, not {amount!r}")
        return Budget(kind, number)
    if suffix == "%" and 0 < number <= 100:
        return Budget(kind, number / 100, is_share=True)
    if not suffix and 0 < number <= 1:
        return Budget(kind, number, is_share=True)
    if suffix in _SCALES and number * _SCALES[suffix] > 1 and (suffix or number.is_integer()):
        return Budget(kind, number * _SCALES[suffix])
    raise SecateurError(f"{kind} must be a share such as 0.5 or 50%, or a count such as 300M, not {amount!r}")


def _split(kind: str, amount: Amount) -> tuple[float, str]:
    if isinstance(amount, Real) and not isinstance(amount, bool) and 0 <= float(amount) < math.inf:
        return float(amount), ""
    if isinstance(amount, str) and (match := _AMOUNT.fullmatch(amount.strip().lower())):
        return float(match[1].replace(",", "")), match[2]
    raise SecateurError(f"{kind} must be a number of 0 or more, written like 0.5, not {amount!r}")


def allowed(allow: Allow, budget: Budget, able: Collection[str], method: str) -> set[str]:
    """What may change besides channel counts, for a method that is `able` to change those things."""
    if allow is None:
        return {"blocks", "factors"}.intersection(able) if budget.kind == "speedup" else set()
    given = allow if isinstance(allow, Iterable) and not isinstance(allow, str) else [allow]
    names = {name for item in given for name in re.findall(r"[^,\s]+", str(item).lower())}
    if unknown := names - {"all", "none", *FREEDOMS}:
        raise SecateurError(f"allow takes {', '.join(FREEDOMS)}, all or none, not {min(unknown)!r}")
    names = set(FREEDOMS) if "all" in names else names - {"none"}
    if unable := names.difference(able):
        raise SecateurError(f"{method} cannot use allow={min(unable)}; auto can")
    return names

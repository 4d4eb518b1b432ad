"""HTML from templates. Every value is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from secateur import wording

_environment = Environment(
    loader=PackageLoader("secateur.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda x: wording.printable(x) if isinstance(x, str) and not isinstance(x, Markup) else x,
)
_environment.filters.update(count=wording.count, rounded=wording.rounded)


def render(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(values)

from collections.abc import Callable
from typing import Any

from jinja2 import utils

class Namespace(utils.Namespace):
    """Jinja's namespace, compiled. Templates can assign only to instances of Jinja's class."""

class Guards:
    """Comes before Jinja's sandbox among an environment's bases, and overrides four methods.

    `call` and `call_binop` charge the budget. `getattr` and `getitem` give Jinja's own answer,
    without its tests for a dozen types where none can apply.
    """

class GuardedFilter:
    """A filter that charges the budget."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None: ...
    def __call__(self, *arguments: Any, **options: Any) -> Any: ...

"""Measure, explain and repair how causal language models echo their context."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unecho.errors import UnechoError

if TYPE_CHECKING:
    from unecho.model.folding import edited
    from unecho.workflows.audit import audit, search
    from unecho.workflows.explain import explain
    from unecho.workflows.export import export
    from unecho.workflows.fix import fix
    from unecho.workflows.induction import induction
    from unecho.workflows.measure import measure
    from unecho.workflows.patch import patch
    from unecho.workflows.result import report
    from unecho.workflows.retrieval import retrieval
    from unecho.workflows.study import study

__all__ = [
    "UnechoError",
    "audit",
    "edited",
    "explain",
    "export",
    "fix",
    "induction",
    "measure",
    "patch",
    "report",
    "retrieval",
    "search",
    "study",
]

_HOMES = {"edited": "model.folding", "search": "workflows.audit", "report": "workflows.result"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import unecho` and `unecho --help` do not wait for torch.
    if name not in __all__:
        raise AttributeError(f"module 'unecho' has no attribute {name!r}")
    return getattr(import_module(f"unecho.{_HOMES.get(name, f'workflows.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__

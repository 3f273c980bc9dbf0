"""The user's own functions, such as a transform or a judge."""

import os
import pkgutil
import sys
from typing import Any

from lit_align._core.errors import UserError


def imported(path: str, what: str) -> Any:
    """The user's object at an import path such as `module.name`. The module may lie in the current folder."""
    if os.getcwd() not in sys.path:  # `python -m` puts it there, and the `lit-align` script does not
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"{what} {path!r} cannot be imported: {error}. Name it as in module.function.") from error

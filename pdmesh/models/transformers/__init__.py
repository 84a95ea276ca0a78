"""The transformers back end, which serves architectures that have no family in pdmesh.

transformers builds the model. pdmesh gives it paged attention, and runs its linear layers and
experts on the worker's kernels. Each token is a sequence of its own to transformers, with its
position as an argument, so nothing but attention can carry anything from one token to another.

A model is served only if it passes three stages:

1. `config` refuses what config.json shows to be unsupported.
2. `probe` runs the model without weights, and records or refuses what it asks of attention.
3. `check` compares the loaded model, as it will be served, with its plain forward pass.

Only `spec` may be imported where torch or transformers may be missing. Other packages reach the
rest through `import_function`.
"""

import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def import_function(name: str) -> Callable[..., Any]:
    """Imports MODULE:FUNCTION from this package, and with it torch and transformers."""
    # Where it can import `kernels`, transformers downloads code from the hub and runs it, even to
    # see whether it could. An entry of None makes a package look absent.
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    function: Callable[..., Any] = pkgutil.resolve_name(f"{__name__}.{name}")
    return function

"""Tries every causal model type in transformers, and writes the list in docs/architectures.md."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
import transformers

from pdmesh.errors import StartupError
from pdmesh.models.families import FAMILIES
from pdmesh.models.refusal import TRY_VLLM
from tests.support import architectures
from tests.support.architectures import CAUSAL_TYPES
from tests.support.loaded import Loaded

pytestmark = pytest.mark.timeout(1800)

PAGE = Path(__file__).parents[2] / "docs/architectures.md"
TOLERANCE = 1e-3
REASONS = {
    r"it has .*(indexed|sparse)_attention.* layers|is sparse": "Sparse attention",
    r"it has chunked_attention layers": "Chunked attention",
    r"it has .* layers|it has convolutions": "A recurrent state or convolutions",
    r"attention interface": "Attention code of its own",
    r"Mask": "A mask of its own",
    r"other keys than one|shared_kv_states": "Attention over something other than its own tokens",
    r"plain forward pass": "Fails the start-up check, since it ignores or shifts the positions",
    r"requires the timm library": "Needs the timm package, and is untested",
}
FIRST_HEADING = "## Served"
LISTS = """

{num_served} of the {total} types in transformers {version} are served:

{served}.

## Refused

| Reason | Types |
|---|---|
{refused}
"""


def label(model_type, refusal=""):
    architecture = CAUSAL_TYPES[model_type]
    # A type that borrows another's class is published under an architecture of its own.
    is_own_class = getattr(transformers, architecture).config_class.model_type.startswith(
        model_type
    )
    name = f"**{model_type}**" if is_own_class and architecture in FAMILIES else model_type
    return f"{name}\\*" if TRY_VLLM in refusal else name


def lists(served, refusals):
    by_reason = defaultdict(list)
    for model_type, refusal in refusals.items():
        reasons = [reason for pattern, reason in REASONS.items() if re.search(pattern, refusal)]
        assert reasons, f"{model_type} is refused for an unexpected reason: {refusal}"
        by_reason[reasons[0]].append(label(model_type, refusal))
    return LISTS.format(
        total=len(CAUSAL_TYPES),
        version=transformers.__version__,
        num_served=len(served),
        served=", ".join(map(label, served)),
        refused="\n".join(f"| {key} | {', '.join(by_reason[key])} |" for key in sorted(by_reason)),
    )


def test_every_causal_type_matches_or_is_refused_and_the_docs_list_them(tmp_path):
    errors = {}
    refusals = {}
    for model_type in CAUSAL_TYPES:
        folder = architectures.save(tmp_path / model_type, model_type)
        try:
            loaded = Loaded(folder, model_impl="transformers")
        except StartupError as error:
            refusals[model_type] = str(error)
        else:
            errors[model_type] = architectures.largest_error(loaded, folder)
    print(f"\n{len(errors)} types are served, with errors up to {max(errors.values()):.1e}")
    assert {name: error for name, error in errors.items() if not error < TOLERANCE} == {}
    assert len(errors) >= 100
    committed = PAGE.read_text()
    introduction, _, _ = committed.partition(FIRST_HEADING)
    PAGE.write_text(introduction + FIRST_HEADING + lists(errors, refusals))
    assert PAGE.read_text() == committed, f"{PAGE} was out of date, and has been rewritten"

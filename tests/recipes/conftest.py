import pytest
import yaml

from pdmesh.recipes.load import RecipeOptions, load


@pytest.fixture
def read(tmp_path):
    """Loads a recipe from bytes, text, or a mapping."""

    def read(content, *overrides, environ=None, **options):
        if isinstance(content, dict):
            content = yaml.safe_dump(content, sort_keys=False)
        file = tmp_path / "recipe.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(str(file), RecipeOptions(overrides=overrides, **options), environ or {})

    return read

"""The release's commands, flags, variables and settings are still accepted, and mean the same."""

import pytest
from pydantic import SecretStr

from pdmesh.cli.jobs import EvalFlags, SweepFlags
from pdmesh.config.settings import ROLES
from pdmesh.config.sources import from_flags, parse_overrides, resolve
from tests.compat.differences import lost_entries
from tests.compat.versions import CURRENT, RELEASED

RELEASED_ROLES = ["bootstrap", "gateway", "prefill", "decode"]
# These commands read their flags from a class of settings.
RELEASED_COMMANDS = [*RELEASED_ROLES, "bench sweep", "eval"]
SETTINGS_CLASSES = ROLES | {"bench sweep": SweepFlags, "eval": EvalFlags}


@pytest.fixture(scope="module")
def released_settings():
    described = RELEASED.run_program("released_settings.py")
    assert sorted(described) == sorted(RELEASED_COMMANDS)
    return described


def accepted_values(settings):
    """Yields each released setting's name and description, with each value that it accepted."""
    for name, setting in settings.items():
        assert setting["accepted"], f"add a sample that suits {name} to released_settings.py"
        for sample in setting["accepted"]:
            yield name, setting, sample


def value_of(settings, name):
    value = getattr(settings, name)
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def test_released_commands_keep_their_flags_variables_and_defaults():
    released = RELEASED.run_program("describe_commands.py")
    assert released["pdmesh status --url: variable"] == "PDMESH_URL"
    assert "pdmesh up --launcher: choice ray" in released
    assert lost_entries(released, CURRENT.run_program("describe_commands.py")) == []


@pytest.mark.parametrize("command", RELEASED_COMMANDS)
def test_released_settings_keep_their_defaults(released_settings, command):
    released = {name: setting["default"] for name, setting in released_settings[command].items()}
    current = {}
    for name, field in SETTINGS_CLASSES[command].model_fields.items():
        current[name] = "required" if field.is_required() else field.default
    assert lost_entries(released, current) == []


@pytest.mark.parametrize("command", RELEASED_COMMANDS)
def test_released_settings_are_accepted_as_flags(released_settings, command):
    described = released_settings[command]
    for name, setting, sample in accepted_values(described):
        companions = []
        for other, text in sample["companions"].items():
            companions += [described[other]["flags"][0], text]
        for flag in setting["flags"]:
            arguments = [*companions, flag, sample["text"]]
            settings = from_flags(SETTINGS_CLASSES[command], command, arguments, {})
            assert value_of(settings, name) == sample["value"], arguments


@pytest.mark.parametrize("role", RELEASED_ROLES)
def test_released_settings_are_accepted_as_variables(released_settings, role):
    for name, setting, sample in accepted_values(released_settings[role]):
        for variable in setting["variables"]:
            settings = resolve(ROLES[role], sample["companions"], {variable: sample["text"]})
            assert value_of(settings, name) == sample["value"], variable


@pytest.mark.parametrize("role", RELEASED_ROLES)
def test_released_settings_are_accepted_by_set(released_settings, role):
    targets = [role, "workers"] if role in ("prefill", "decode") else [role]
    for name, setting, sample in accepted_values(released_settings[role]):
        for key in setting["keys"]:
            for target in targets:
                override = f"{target}.{key}={sample['text']}"
                given = sample["companions"] | parse_overrides([override])[role]
                assert value_of(resolve(ROLES[role], given, {}), name) == sample["value"], override


@pytest.mark.parametrize(
    "arguments",
    [
        ["--version"],
        ["validate", "no-such-recipe.yaml"],
        ["compare", "no-such-folder"],
        ["up", "--set=decode.page_size=0"],
        ["bootstrap", "--no-such-flag"],
    ],
    ids=" ".join,
)
def test_commands_exit_with_the_released_codes(arguments):
    released = RELEASED.run_cli(*arguments)
    assert "Traceback" not in released.stderr
    assert CURRENT.run_cli(*arguments).returncode == released.returncode

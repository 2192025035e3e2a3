"""The settings classes, and the parser, recipe reader and `compare` syntax that derive from their declarations."""

import math
import subprocess
import sys
from dataclasses import MISSING, dataclass, fields
from pathlib import Path

import numpy as np
import pytest

from neurosvm.cli import options as cli_options
from neurosvm.cli.options import list_options
from neurosvm.cli.parser import COMMANDS, build_parser, parse_arguments
from neurosvm.errors import InputError
from neurosvm.learn.learners import list_learners
from neurosvm.learn.transformers import list_transformers
from neurosvm.settings import Analysis, Prepared, Resources, Scans
from neurosvm.settings.declaration import Constraint, Section, declare_option
from neurosvm.settings.method import parse_pipeline

GROUP_COMMAND = ["bids", "out", "group"]
HEAVY_PACKAGES = {"matplotlib", "nibabel", "nilearn", "nipype", "numba", "numpy", "pandas", "scipy", "sklearn"}


def parse_group_arguments(*arguments):
    return parse_arguments([*GROUP_COMMAND, *map(str, arguments)])


@pytest.mark.parametrize("command", [[], ["analyze"], ["predict"], ["submit"], ["demo"]])
def test_help_imports_no_scientific_library(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "neurosvm", *command, "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "usage: neurosvm" in result.stdout
    assert "neurosvm" in imported
    assert imported & HEAVY_PACKAGES == set()


@pytest.mark.parametrize("settings_class", [Analysis, Prepared, Resources, Scans])
def test_every_field_is_an_option_with_a_class_level_default(settings_class):
    option_names = {option.name for command in COMMANDS.values() for option in list_options(command.sections)}
    for field in fields(settings_class):
        assert field.name in option_names
        assert getattr(settings_class, field.name, MISSING) == field.default


def test_one_field_adds_an_option_a_recipe_key_and_its_validation(monkeypatch, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Extended(Analysis):
        peak_distance: float = declare_option(
            8.0, Section.VOXELS, "see `fwhm`", constraint=Constraint.from_range(0, 50, unit="mm")
        )

    monkeypatch.setattr(cli_options, "_DECLARING_CLASSES", (Scans, Extended, cli_options._CommandOptions))
    (tmp_path / "recipe.toml").write_text("peak-distance = 5")
    assert parse_group_arguments("--peak-distance", 4).peak_distance == 4
    assert parse_group_arguments("--config", tmp_path / "recipe.toml").peak_distance == 5
    assert "see --fwhm (default: 8.0)" in " ".join(build_parser("analyze").format_help().split())
    with pytest.raises(InputError, match="`peak_distance` must be a number >= 0 and <= 50 mm"):
        Extended(target="group", peak_distance=51)


@pytest.mark.parametrize(
    ("arguments", "name", "expected"),
    [
        ("--cost 1 --C 10 inf", "C", [1, 10, math.inf]),
        ("--neighbors 3", "neighbours", [3]),
        ("--n_cpus 3", "nprocs", 3),
        ("--n-cpus 3", "nprocs", 3),
        ("-w scratch", "work_dir", Path("scratch")),
        ("--participant_label 01 02", "participant_label", ["01", "02"]),
        ("--tissue gm wm", "tissue", ["GM", "WM"]),
        ("--no_tiv", "no_tiv", True),
        ("", "no_tiv", None),
    ],
)
def test_aliases_and_value_types(arguments, name, expected):
    assert getattr(parse_group_arguments(*arguments.split()), name) == expected


@pytest.mark.parametrize(("name", "list_choices"), [("machine", list_learners), ("reduce", list_transformers)])
def test_choices_come_from_the_registries(name, list_choices):
    for choice in list_choices():
        assert getattr(parse_group_arguments(f"--{name}", choice), name) == choice
    with pytest.raises(InputError, match="invalid choice: 'unknown'"):
        parse_group_arguments(f"--{name}", "unknown")


@pytest.mark.parametrize(
    ("name", "valid_values", "invalid_values"),
    [
        ("C", [1e-6, math.inf, np.float32(2), [1, 10]], [0, math.nan, "1", [1, -1]]),
        ("nu", [0.5], [0, 1]),
        ("gamma", [1e-9], [0, math.inf]),
        ("offset", [-3, 0], [math.inf, -math.inf, math.nan]),
        ("epsilon", [0, 100], [-1, 101]),
        ("degree", [1, 2.0, np.int64(3)], [0, 1.5, math.inf]),
        ("variance", [1], [0, 1.1]),
        ("kernel", ["rbf", np.dot], ["gaussian"]),
        ("select", ["t", ["cat", "score"]], ["f", ["score", "t"], ["t", "cat"]]),
        ("cut_level", [None, 0.5], [0, 1]),
        ("tissue", ["WM", ["WM", "GM"]], ["CSF", [], ["GM", "GM"]]),
        ("name", [None, "a b"], ["", "../up", ".hidden"]),
        ("fwhm", [None, 0, 30], [-1, 31, "8"]),
        ("cv", [None, "kfold"], ["bootstrap"]),
        ("folds", [2], [1, None]),
        ("draws", [1, 1000], [0, 1001]),
        ("permutations", [0, 100_000], [-1, 100_001]),
        ("seed", [0, 2**63], [-1, None]),
    ],
)
def test_invalid_values_are_rejected_by_name(name, valid_values, invalid_values):
    for value in valid_values:
        Analysis(target="group", **{name: value})
    for value in invalid_values:
        with pytest.raises(InputError, match=f"`{name}` must be"):
            Analysis(target="group", **{name: value})


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"no_tiv": True, "proportional": True}, "proportional"),
        ({"atlas_names": "names.tsv"}, "atlas"),
        ({"scale": "within-group"}, "cv_group"),
        ({"cv": "logo"}, "cv_group"),
        ({"cv": "kfold", "draws": 2}, "cv"),
        ({"tfce": True, "permutations": 0}, "permutations"),
        ({"cut": "top", "cut_level": 0.5}, "cut_level"),
        ({"compare": ["C=1", "C=1"]}, "compare"),
    ],
)
def test_invalid_combinations_are_rejected_by_name(options, name):
    with pytest.raises(InputError, match=f"`{name}` must be"):
        Analysis(target="group", **options)


def test_the_cli_spells_parameters_as_options(cli, tmp_path):
    status, output = cli(tmp_path, tmp_path / "out", "group", "--target", "group", "--cv", "logo")
    assert status == 2
    assert output == "neurosvm: error: --cv-group must be given with --cv logo\n"


def test_a_recipe_is_typed_and_its_paths_are_relative_to_its_directory(tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        'mask = "mask.nii"\nC = [1, "inf"]\nclass-weight = {a = 2}\ntfce = true\nno_tiv = false\nseed = 1'
    )
    arguments = parse_group_arguments("--config", recipe, "--seed", 2)
    assert vars(arguments)["C"] == [1, math.inf]
    assert arguments.mask == tmp_path / "mask.nii"
    assert arguments.class_weight == ["a=2"]
    assert arguments.tfce
    assert not arguments.no_tiv
    assert arguments.seed == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = [1, 2]", "'seed' takes one value"),
        ('config = "other.toml"', "'config' is not an option"),
        ('folds = "many"', "invalid int value"),
    ],
)
def test_an_invalid_recipe_is_rejected(text, message, tmp_path):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(InputError, match=rf"recipe\.toml: .*{message}"):
        parse_group_arguments("--config", tmp_path / "recipe.toml")


def test_a_pipeline_is_typed_by_the_fields_of_method():
    name, options = parse_pipeline("select=cat,score cut-level=0.01 c=1,10 components=3 probability")
    assert name == "cat+score-cut-level0.01-c1+10-components3-probability"
    assert options == {
        "select": ("cat", "score"),
        "cut_level": 0.01,
        "C": (1, 10),
        "components": 3,
        "probability": True,
    }
    for text in ("folds=3", "C=1 C=2", "degree=1.5", "probability=maybe", "name=a/b"):
        with pytest.raises(InputError, match=f"`compare` '{text}'"):
            parse_pipeline(text)

from dataclasses import replace
from pathlib import Path

import pytest

from fedct.config import load_recipe
from fedct.errors import InputError
from fedct.settings import parse_settings, read_settings
from fedct.workflows.site_data import DataSettings
from fedct.workflows.train import TrainSettings


def recipe_from(tmp_path, content):
    (tmp_path / "settings.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe("corediff", "tiny", read_settings(tmp_path / "settings.yaml"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    text = "# Größe\r\ntraining:\r\n  learning_rate: 2e-4\r\n  steps: '70'\r\nmodel:\r\n"
    recipe = recipe_from(tmp_path, text.encode(encoding))
    assert (recipe.training.learning_rate, recipe.training.steps) == (0.0002, 70)
    assert recipe.model == load_recipe("corediff", "tiny").model


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training: {learnign_rate: 1}", "no setting 'learnign_rate'. Did you mean 'learning_rate'"),
        ("zzz: 1", "The settings are: model, training"),
        ("training: {steps: many}", "steps: Input should be a valid integer.*'many'"),
        ("training: {steps: yes}", "steps is True, but must be a number"),
        ("training: {steps: 1.5}", "steps: Input should be a valid integer"),
        ("training: {patch_px: 50}", "multiple of 8"),
        ("training: {learning_rate: .nan}", "learning_rate is nan"),
        ("model: {width: 100000}", "width is 100000, but must be between 1 and 256"),
        ("model: {width: 8}\nmodel: {width: 9}", "'model' is set twice"),
        ("a: &a [1]\nb: *a", "aliases are not read"),
        ("model: [", "not valid YAML"),
        ("[" * 3000, "not valid YAML"),
        ("- 1", "holds a list"),
        ("#" * 2_000_000, "larger than 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        recipe_from(tmp_path, text)


def test_unknown_presets_and_methods_list_the_known():
    with pytest.raises(InputError, match="paper, compact, tiny"):
        load_recipe("corediff", "huge")
    with pytest.raises(InputError, match="It has: corediff"):
        load_recipe("../corediff", "tiny")


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[1] / "configs").glob("*.yaml")), ids=lambda p: p.name
)
def test_the_example_files_load(path):
    settings = parse_settings(TrainSettings, read_settings(path), path.name)
    parse_settings(DataSettings, settings.data or {}, path.name)
    changed = load_recipe(
        "corediff", settings.preset, {"model": settings.model, "training": settings.training}
    )
    assert changed != load_recipe("corediff", settings.preset)


def test_a_number_is_never_read_as_octal_or_as_a_time(tmp_path):
    (tmp_path / "a.yaml").write_text("max_slices: 010")
    assert parse_settings(DataSettings, read_settings(tmp_path / "a.yaml"), "a").max_slices == 10
    (tmp_path / "b.yaml").write_text("max_slices: 1:30")
    with pytest.raises(InputError, match="max_slices"):
        parse_settings(DataSettings, read_settings(tmp_path / "b.yaml"), "b")


def test_one_stage_can_be_changed_and_a_misspelt_one_is_refused():
    preset = load_recipe("diffuce", "tiny").training.stages
    stages = load_recipe(
        "diffuce", "tiny", {"training": {"stages": {"bridge": {"share": 9}}}}
    ).training.stages
    assert stages == preset | {"bridge": replace(preset["bridge"], share=9)}
    for wrong, message in (
        ({"brige": {}}, "names 'brige'"),
        ({"bridge": {"shares": 1}}, "Did you mean 'share'"),
    ):
        with pytest.raises(InputError, match=message):
            load_recipe("diffuce", "tiny", {"training": {"stages": wrong}})

"""A data setting's one declaration reaches Python's signature, a user's own parser and the stores."""

import inspect

import pytest
from jsonargparse import ArgumentParser

from lit_align import PreferenceDataModule
from lit_align._core.errors import UserError
from lit_align._data.settings import declared


class OwnData(PreferenceDataModule):
    def __init__(self, week: int = 1, **kwargs):
        super().__init__(**kwargs)
        self.save_hyperparameters("week")


@pytest.mark.parametrize("cls", [PreferenceDataModule, OwnData])
def test_a_parser_gets_each_setting_with_its_type_default_and_help(cls):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, "data")
    actions = {action.dest: action for action in parser._actions}
    for each in declared():
        action = actions[f"data.{each.name}"]
        assert (action.default, action.help) == (each.default, each.metadata["help"])
    parsed = parser.parse_args(["--data.max_length=7", "--data.columns={label: vote}"])
    settings = parser.instantiate(parsed).data.settings
    assert (settings.max_length, settings.columns) == (7, {"label": "vote"})


def test_only_settings_are_arguments():
    assert set(inspect.signature(PreferenceDataModule).parameters) == {"spec", *(each.name for each in declared())}
    for name in ("day", "bach_size"):
        with pytest.raises(TypeError, match=name):
            PreferenceDataModule(**{name: 1})


@pytest.mark.parametrize("wrong", [{"num_workers": -1}, {"max_tokens": 2.5}, {"min_gap": -1}, {"balance": "x"}])
def test_a_wrong_value_is_named(wrong):
    with pytest.raises(UserError, match=f"data.{next(iter(wrong))} must be"):
        PreferenceDataModule(**wrong)

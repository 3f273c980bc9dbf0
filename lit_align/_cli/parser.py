"""The command line's parser and its Trainer, on LightningCLI."""

import argparse
import inspect
import pkgutil
from dataclasses import replace
from typing import Any

import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_align._checkpoint.upgrade import CONFIG_HEADER
from lit_align._cli import ckpt_path, commands, help, loss_names, mistakes, yaml_keys
from lit_align._cli import trainer as trainer_config
from lit_align._cli.commands import COMMANDS, WITHOUT_SETTINGS
from lit_align._cli.commands._flags import RUN_SETTINGS, add_run_settings
from lit_align._cli.commands.sample import ON_THE_SERVER
from lit_align._cli.job import Job
from lit_align._core.errors import UserError
from lit_align._core.secrets import without_secrets
from lit_align.callbacks import Report
from lit_align.datamodule import PreferenceDataModule
from lit_align.module import AlignmentModule


class CLI(LightningCLI):
    """The `lit-align` command: Lightning's four subcommands, and ours."""

    def __init__(self, arguments: list[str]) -> None:
        self.arguments = arguments
        if text := help.asked_for(arguments):
            print(text)
            return
        mistakes.require_command(arguments)
        yaml_keys.refuse_repeated(arguments)
        if arguments[0] in WITHOUT_SETTINGS:
            _run_without_settings(arguments[0], arguments[1:])
            return
        super().__init__(
            AlignmentModule,
            PreferenceDataModule,
            save_config_callback=None,
            trainer_defaults=trainer_config.DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": "lit-align", "description": "Align a language model.", "exit_on_error": False},
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    # Parsing

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.set_defaults({"model.loss": {"class_path": "lit_align.losses.KTO"}})
        parser.add_class_arguments(Report, "report")
        add_run_settings(parser)

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        subcommands = parser.add_subcommands()
        self._command = next(name for name in self.arguments if name in COMMANDS)  # a --config may come before it
        self._subcommand_parsers = {name: self.init_parser() for name in COMMANDS if name not in WITHOUT_SETTINGS}
        for name, own in self._subcommand_parsers.items():
            if name == self._command:  # filling in the others would take a second
                self._add_arguments(own)
                commands.module_of(name).add_arguments(own)
            subcommands.add_subcommand(name, own)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            implied = ckpt_path.settings_of(self.arguments)
            if self._command == "sample" and any(word.partition("=")[0] == "--server" for word in self.arguments):
                implied = [f"--model.policy={ON_THE_SERVER}"]
            first, *rest = ckpt_path.with_upgraded_configs(self.arguments)
            with loss_names.in_any_case():
                self.config = parser.parse_args([first, *implied, *rest])
        except argparse.ArgumentError as error:
            defaults = self._parser(self._command).get_defaults()
            defaults["model.loss"] = None  # its arguments depend on the loss
            raise mistakes.explain(error, self._command, dict(defaults.items())) from None

    def _parse_ckpt_path(self) -> None:
        """Our parent lets a checkpoint's settings override the command line."""

    @property
    def options(self) -> Any:
        return self.config[self.subcommand]

    # Building

    def instantiate_classes(self) -> None:
        _refuse_second_rate(self.options.model.optimizer)
        options = self.options.clone()
        has_trainer = self.subcommand in commands.WITH_TRAINER
        if has_trainer:
            trainer_config.prefer_our_deepspeed(options.trainer)
        else:
            options.pop("trainer")  # its loggers and strategy would make folders and start ranks
        if self.subcommand == "compare":  # it loads both models itself, and the config's loss may take no reference
            options.model.reference = None
        built = self._parser(self.subcommand).instantiate(options)
        self.job = Job(self.options, built.model, built.data, built.report)
        if has_trainer:
            arguments = dict(built.trainer.items(branches=False, nested=False))
            self.job = replace(self.job, trainer_arguments=arguments, config_text=self._config_text())

    def _config_text(self) -> str:
        """Without this command's own flags, so that the file starts a new run and suits every command."""
        options = self.options.clone()
        for name in set(vars(options)) - {"seed_everything", "trainer", "model", "data", "report", *RUN_SETTINGS}:
            options.pop(name)
        text = self._parser(self.subcommand).dump(options, skip_unset=False, skip_validation=True)
        settings = yaml.safe_load(text)
        if (public := without_secrets(settings)) != settings:
            text = yaml.safe_dump(public, sort_keys=False, allow_unicode=True)
        return CONFIG_HEADER + text

    # Running

    def _run_subcommand(self, subcommand: str) -> None:
        commands.module_of(subcommand).run(self.job)


class _ParseOnly(CLI):
    """The command line, as far as its parsed settings."""

    def _set_seed(self) -> None:
        pass

    instantiate_classes = _set_seed

    def _run_subcommand(self, subcommand: str) -> None:
        pass


def fit_options(arguments: list[str]) -> Any:
    """The settings that `fit` would have with these arguments. Nothing is built."""
    return _ParseOnly(["fit", *arguments]).options


def _run_without_settings(command: str, arguments: list[str]) -> None:
    parser = commands.own_parser(command)
    if parser.get_default("overrides") is None:
        options = parser.parse_args(arguments)
    else:
        options, overrides = parser.parse_known_args(arguments)
        options = argparse.Namespace(**vars(options) | {"overrides": overrides})
    commands.module_of(command).run(options)


def _refuse_second_rate(optimizer: Any) -> None:
    """The parser offers the optimizer's own `lr`, and fills in its default. `model.learning_rate` replaces it."""
    rate = optimizer.get("init_args.lr") if hasattr(optimizer, "class_path") else None
    if rate is None:
        return
    if rate != inspect.signature(pkgutil.resolve_name(optimizer.class_path)).parameters["lr"].default:
        raise UserError("Set the learning rate as model.learning_rate, not as the optimizer's lr.")

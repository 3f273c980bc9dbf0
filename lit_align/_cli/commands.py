"""The command line's parser and its Trainer, on LightningCLI."""

import argparse
import inspect
import pkgutil
import sys
from pathlib import Path
from typing import Any

import lightning as L
import yaml
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from lit_align._checkpoint.upgrade import CONFIG_HEADER
from lit_align._cli import callbacks, catalog, ckpt_path, help, loss_names, mistakes, tools, yaml_keys
from lit_align._cli import trainer as trainer_config
from lit_align._cli.catalog import COMMANDS, LIGHTNINGS, PLAIN, RUN_SETTINGS
from lit_align._cli.job import Job
from lit_align._cli.outputs import SaveConfig, require_new
from lit_align._errors import UserError
from lit_align._lightning.loop import last_validation
from lit_align._lightning.run_folder import RunLock, continue_in
from lit_align._lightning.run_logger import Earlier
from lit_align._models.checkpoint import read_metadata
from lit_align._secrets import without_secrets
from lit_align.callbacks import Report
from lit_align.datamodule import PreferenceDataModule
from lit_align.module import AlignmentModule


class CLI(LightningCLI):
    """The `lit-align` command: Lightning's four subcommands, and ours."""

    model: AlignmentModule
    datamodule: PreferenceDataModule

    def __init__(self, arguments: list[str]) -> None:
        self.arguments = arguments
        if text := help.asked_for(arguments):
            print(text)
            return
        mistakes.require_command(arguments)
        yaml_keys.refuse_repeated(arguments)
        if arguments[0] in PLAIN:
            _run_plain(arguments[0], arguments[1:])
            return
        self.checkpoint: Path | None = None
        self._lock = RunLock()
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
        catalog.add_run_settings(parser)

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        commands = parser.add_subcommands()
        self._command = next(name for name in self.arguments if name in COMMANDS)  # a --config may come before it
        self._subcommand_parsers = {name: self.init_parser() for name in COMMANDS if name not in PLAIN}
        for name, own in self._subcommand_parsers.items():
            if name == self._command:  # filling in the others would take a second
                self._add_arguments(own)
                catalog.add_flags(own, name)
            commands.add_subcommand(name, own, help=COMMANDS[name])

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            implied = ckpt_path.settings_of(self.arguments)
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
        if self.subcommand in LIGHTNINGS:
            trainer_config.prefer_our_deepspeed(self.options.trainer)
            return super().instantiate_classes()
        options = self.options.clone()
        options.pop("trainer")  # its loggers and strategy would make folders and start ranks
        if self.subcommand == "compare":  # it loads both models itself, and the config's loss may take no reference
            options.model.reference = None
        built = self._parser(self.subcommand).instantiate_classes(options)
        self.job = Job(self.options, built.model, built.data, built.report)

    def instantiate_trainer(self, **kwargs: Any) -> L.Trainer:
        config = dict(self._get(self.config_init, "trainer").items(branches=False, nested=False))
        fitting, asked = self.subcommand == "fit", self.options.ckpt_path
        root = trainer_config.logs_root(config)
        self.checkpoint = ckpt_path.resolve(asked, root, self._weights_only, required=not fitting, resuming=fitting)
        saved = read_metadata(self.checkpoint, self._weights_only) if self.checkpoint else None
        # Here, before other ranks start, a mistake in the data is told once.
        self.datamodule.prepare_splits(self.subcommand, self.model.batch_spec)
        require_new(self.options.get("output"), folder=False)
        trainer_config.complete(config)
        job = Job(self.options, self.model, self.datamodule, self._get(self.config_init, "report"))
        config["callbacks"] = [
            SaveConfig(self._config_text()),
            *([self._lock, *callbacks.for_fit(job, config)] if fitting else callbacks.for_evaluation(job, config)),
        ]
        earlier = self.checkpoint.parent.parent if self.checkpoint and fitting else None
        log = _earlier_log(earlier, saved) if earlier and saved else None
        trainer_config.add_logger(config, earlier if asked == "last" else None, log)
        trainer = trainer_config.build(config)
        if earlier and asked == "last":
            continue_in(trainer, earlier)
        return trainer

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
        if subcommand in catalog.OWN_FILE:
            return catalog.module_of(subcommand).run(self.job)
        if subcommand not in LIGHTNINGS:
            return getattr(tools, subcommand)(self.job)
        arguments = {name: self.options[name] for name in ("verbose", "weights_only") if name in self.options}
        arguments |= {"model": self.model, "datamodule": self.datamodule, "ckpt_path": self.checkpoint}
        if subcommand != "fit":  # read as plain weights, so any strategy can evaluate any checkpoint
            checkpoint = arguments.pop("ckpt_path")
            self.model.models.weights_from = (checkpoint, self._weights_only) if checkpoint else None
        if subcommand == "predict":
            arguments["return_predictions"] = False
        try:
            getattr(self.trainer, subcommand)(**arguments)
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # which Lightning turns into exit code 1
                print("\nInterrupted.", file=sys.stderr)
                raise SystemExit(130) from None
            raise
        finally:
            self._lock.release()

    @property
    def _weights_only(self) -> bool | None:
        return self.options.get("weights_only")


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


def _run_plain(command: str, arguments: list[str]) -> None:
    parser, run = catalog.plain_parser(command), catalog.module_of(command).run
    if command == "sweep":  # what it does not know is for `fit`
        run(*parser.parse_known_args(arguments))
    else:
        run(parser.parse_args(arguments))


def _earlier_log(folder: Path, checkpoint: dict[str, Any]) -> Earlier:
    step, loop = checkpoint["global_step"], checkpoint.get(PreferenceDataModule.__name__, {}).get("loop")
    return Earlier(folder / "metrics.csv", step, last_validation(loop, step))


def _refuse_second_rate(optimizer: Any) -> None:
    """The parser offers the optimizer's own `lr`, and fills in its default. `model.learning_rate` replaces it."""
    rate = optimizer.get("init_args.lr") if hasattr(optimizer, "class_path") else None
    if rate is None:
        return
    if rate != inspect.signature(pkgutil.resolve_name(optimizer.class_path)).parameters["lr"].default:
        raise UserError("Set the learning rate as model.learning_rate, not as the optimizer's lr.")

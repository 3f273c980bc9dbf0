"""What the exports of earlier releases say in their card or their run's folder, and today's in their manifest."""

import json
import re
from pathlib import Path

from lit_align._checkpoint.format import NO_HOLD_OUT, HoldOutRecord
from lit_align._checkpoint.upgrade import upgrade_config

# An export of format 1 has no manifest, and is known by its card.
_FORMAT_1_MARK = "made with lit_align and these settings:"
_FORMAT_1_CARD = re.compile(
    rf"---\n(library_name: \w+\n|base_model: .*\n|tags:\n|- .*\n)+---\n\n# Aligned with \w+\n\n.*{_FORMAT_1_MARK}\n\n"
    r"```yaml\n((?!```).*\n)*```\n"
)
_FORMAT_1_FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def files_by_card(card: str, model_files: set[str]) -> set[str]:
    """Return the files that belong to an export with no manifest. A card that someone has edited is theirs."""
    if _FORMAT_1_MARK not in card:
        return set()
    files = {*model_files, *_FORMAT_1_FILES}
    if _FORMAT_1_CARD.fullmatch(card):
        files.add("README.md")
    return files


def quantize_in_card(card: str) -> str | None:
    """Return the `model.quantize` that an adapter trained with."""
    found = re.search(r"^quantize: (4bit|8bit)$", card.partition(_FORMAT_1_MARK)[2], re.MULTILINE)
    return found[1] if found else None


def hold_out_beside(export: Path) -> HoldOutRecord:
    """Return the record that an earlier release's export lacks, from the config and the report in its run's folder."""
    config_file, report_file = (export.resolve().parent / name for name in ("config.yaml", "report.json"))
    if export.name != "model" or not (config_file.is_file() and report_file.is_file()):
        return NO_HOLD_OUT
    data, report = upgrade_config(config_file).get("data", {}), json.loads(report_file.read_bytes())
    settings = {name: data.get(name) for name in ("val_fraction", "hold_out_by", "hold_out_latest", "max_length")}
    return HoldOutRecord(
        settings=settings | {"hold_out_rule": "copies" if "hold_out_by" in data else "conversations"},
        paired="desirable" not in report["data"]["train"],
        supervised=report.get("supervised", False),
        prompts={name: split["prompts"] for name, split in report["data"].items() if name != "test"},
        digest=None,
    )

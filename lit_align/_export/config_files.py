"""An export's config, tokenizer and processor files: the source's own, with only what changed written into them.

transformers 5 writes files that version 4 and some servers misread, and no processor files. Each patched file is
loaded again and compared. If it differs, or there is no source, transformers writes its own.
"""

import copy
import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lit_align._core.errors import StoreError, UserError
from lit_align._models import hub, load
from lit_align._models.spec import over_pixel_limits
from lit_align._models.tokenizer import end_tokens

_PROCESSOR = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
# These say which tokens there are, beside tokenizer.json and its config. A change of tokens would leave them stale.
_TOKEN_LISTS = ("added_tokens.json", "special_tokens_map.json", "tekken.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_TOKENIZER = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", *_TOKEN_LISTS, *_TEMPLATES)
_DTYPE = ("dtype", "torch_dtype")
_NOT_SETTINGS = ("_name_or_path", "_commit_hash", "_from_model_config", "transformers_version", *_DTYPE)


class ModelSource(NamedTuple):
    """Where a model or tokenizer was loaded from. An object may not say, and a folder may be gone."""

    name: str
    model_kwargs: dict[str, Any]

    def find(self, file: str) -> Path | None:
        """Return one of its files, or None if there is none. A store that fails is no reason to leave one out."""
        try:
            return load.find_file(self.name, file, self.model_kwargs) if self.name else None
        except hub.UnknownModel:
            return None
        except StoreError:
            raise
        except UserError:
            return None

    def fetch(self, *, has_towers: bool) -> None:
        """Download what an export will copy now, so that the Hub cannot fail at the end of the run."""
        files = {name: self.find(name) for name in (*_PROCESSOR, *_TOKENIZER, "generation_config.json", "README.md")}
        name, options = load.locate(self.name, load.hub_options(self.model_kwargs))
        in_doubt = not Path(name).is_dir() and not all(hub.is_known(name, file, options) for file in _PROCESSOR)
        if has_towers and in_doubt and not any(files[file] for file in _PROCESSOR):
            raise UserError(
                f"The cached copy of '{name}' lacks its processor files, which an export needs. Run again once the "
                f"Hub can be reached, or after: hf download {name}"
            )

    def copy(self, files: Any, folder: Path) -> list[Path]:
        found = {name: path for name in files if (path := self.find(name))}
        return [shutil.copyfile(path, folder / name) for name, path in found.items()]


def write_processor(folder: Path, source: ModelSource, trained_with: dict[str, Any] | None, tokenizer: Any) -> None:
    """Copy the processor's files, with `model.processor_kwargs` written in, so that a server reads images alike.

    The tokenizer's files must have been written.
    """
    options = trained_with or {}
    for path in source.copy(_PROCESSOR, folder):
        stored = _read(path)
        if path.name == "preprocessor_config.json":
            stored |= over_pixel_limits(options, stored)
        elif path.name == "processor_config.json":
            own = options | {"chat_template": tokenizer.chat_template}
            stored |= {name: value for name, value in own.items() if name in stored}
            if "image_processor" in stored:
                stored["image_processor"] |= over_pixel_limits(options, stored["image_processor"])
        _update(path, stored)
    # Gemma 3's processor overrides these settings of its image processor, unless the tokenizer has them.
    if cropping := {name: value for name, value in options.items() if "pan_and_scan" in name}:
        _update(folder / "tokenizer_config.json", _read(folder / "tokenizer_config.json") | cropping)


def write_config(folder: Path, config: Any, source: ModelSource, dtype: str, stops: list[int] | None) -> None:
    """`stops` are the end tokens, if training changed them."""
    config = copy.deepcopy(config)
    if stops:
        config.get_text_config().eos_token_id = stops if len(stops) > 1 else stops[0]
    path, options = folder / "config.json", load.reading_options(load.for_base(source.model_kwargs))
    with suppress(UserError):
        if source.copy([path.name], folder) and type(before := load.load_config(folder, **options)) is type(config):
            _update(path, _in_dtype(_patched(_read(path), before.to_dict(), config.to_dict()), dtype))
            if _settings(load.load_config(folder, **options).to_dict()) == _settings(config.to_dict()):
                return
    config.save_pretrained(folder)
    _update(path, _in_dtype(_read(path), dtype))


def write_generation_config(folder: Path, config: Any, source: ModelSource, tokenizer: Any) -> list[int] | None:
    """It stops on the end tokens that were trained, too. Returns all end tokens, if some are new."""
    path, now = folder / "generation_config.json", json.loads(config.to_json_string())
    known = [now["eos_token_id"]] if isinstance(now.get("eos_token_id"), int) else now.get("eos_token_id") or []
    stops = [id for id in end_tokens(tokenizer) if id not in known] + known
    if stops != known:
        now["eos_token_id"] = stops
    if source.copy([path.name], folder):
        now = _patched(_read(path), json.loads(type(config).from_pretrained(folder).to_json_string()), now)
    _update(path, now)
    return stops if stops != known else None


def write_tokenizer(folder: Path, tokenizer: Any, source: ModelSource) -> None:
    present = set(folder.iterdir())
    source.copy({*_TOKENIZER, *getattr(tokenizer, "vocab_files_names", {}).values()}, folder)
    with suppress(UserError):
        if (folder / "tokenizer_config.json").exists():
            before, now = _described(_load_tokenizer(folder, source)), _described(tokenizer)
            if before == now:
                return
            _patch_tokenizer(folder, tokenizer, {key for key in now if now[key] != before.get(key)})
            if _described(_load_tokenizer(folder, source)) == now:
                return
    for path in set(folder.iterdir()) - present:
        path.unlink()
    tokenizer.save_pretrained(folder)


def _load_tokenizer(folder: Path, source: ModelSource) -> Any:
    from transformers import AutoTokenizer

    with load.explained("tokenizer of", folder):
        return AutoTokenizer.from_pretrained(folder, **load.reading_options(load.for_base(source.model_kwargs)))


def _described(tokenizer: Any) -> dict[str, Any]:
    """All that decides how a tokenizer reads text. But for `rules`, these are keys of its config."""
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}  # of a call
    else:
        rules = tokenizer.get_vocab()
    settings = {key: getattr(tokenizer, key) for key in ("chat_template", "model_max_length", "padding_side")}
    return {"rules": rules, **settings, **tokenizer.special_tokens_map}


def _patch_tokenizer(folder: Path, tokenizer: Any, changed: set[str]) -> None:
    config, now = _read(folder / "tokenizer_config.json"), _described(tokenizer)
    stale = _TOKEN_LISTS if changed - {"chat_template"} else ()
    for name in (*stale, *(_TEMPLATES if "chat_template" in changed else ())):
        (folder / name).unlink(missing_ok=True)
    if stale:
        config |= {
            key: now[key] for key in (changed | tokenizer.special_tokens_map.keys()) - {"rules", "chat_template"}
        }
        config["added_tokens_decoder"] = {
            id: token.__getstate__() for id, token in tokenizer.added_tokens_decoder.items()
        }
    if "rules" in changed and hasattr(tokenizer, "backend_tokenizer"):
        _update(folder / "tokenizer.json", now["rules"])
    if "chat_template" in changed and isinstance(now["chat_template"], str):
        (folder / "chat_template.jinja").write_text(now["chat_template"], encoding="utf-8", newline="")
        if "chat_template" in config:  # where older readers look
            config["chat_template"] = now["chat_template"]
    _update(folder / "tokenizer_config.json", config)


def _patched(stored: dict[str, Any], before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A file's content, with the changes from `before`, which is how it loads, to `now`."""
    stored = {key: value for key, value in stored.items() if key in now or key not in _settings(before)}
    for key, value in _settings(now).items():
        if value != _settings(before.get(key)):
            nested = all(isinstance(part.get(key), dict) for part in (stored, before, now))
            stored[key] = _patched(stored[key], before[key], value) if nested else value
    return stored


def _settings(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _settings(item) for key, item in value.items() if key not in _NOT_SETTINGS}


def _in_dtype(config: dict[str, Any], dtype: str, *, top: bool = True) -> dict[str, Any]:
    parts = {key: _in_dtype(part, dtype, top=False) for key, part in config.items() if isinstance(part, dict)}
    keys = [key for key in _DTYPE if config.get(key)] or ["dtype"] * top
    return config | parts | dict.fromkeys(keys, dtype)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def _update(path: Path, content: dict[str, Any]) -> None:
    """A file that already says this keeps its bytes."""
    if not path.exists() or _read(path) != content:
        path.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")

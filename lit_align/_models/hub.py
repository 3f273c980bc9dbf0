"""Gets a model's files from the Hugging Face Hub, which has bad days. Only a missing file is passed over."""

import time
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._core.errors import StoreError

ANSWER_WITHIN = 10  # seconds
PAUSES = (1, 4)  # seconds between the attempts

_cache_only: dict[str, bool] = {}  # by model: whether the Hub failed when this process first asked
_missing: set[tuple[str, str, str]] = set()  # the files that the Hub has said it lacks


class _NoAnswer(StoreError):
    """The Hub failed in a way that may pass."""


class UnknownModel(_NoAnswer):
    """The Hub shows no model of that name."""


def is_cache_only(name: str, options: dict[str, Any]) -> bool:
    """Return whether a model comes from the cache alone. Without a cached copy, the Hub's failure is raised."""
    if options.get("local_files_only") or hub.constants.HF_HUB_OFFLINE:
        return True
    if name not in _cache_only:
        try:
            _ask(name, "config.json", options)
            _cache_only[name] = False
        except _NoAnswer as error:
            if not any(_cached(name, file, options) for file in ("config.json", "adapter_config.json")):
                raise
            rank_zero_warn(f"{error} The cached copy is used.")
            _cache_only[name] = True
    return _cache_only[name]


def find(name: str, file: str, options: dict[str, Any]) -> Path | None:
    """Return a model's file, downloaded if need be, or None if the model has no such file."""
    pinned = hub.file_download.REGEX_COMMIT_HASH.fullmatch(options.get("revision") or "")
    if is_cache_only(name, options) or (pinned and is_known(name, file, options)):
        return _cached(name, file, options)
    try:
        if not _ask(name, file, options):  # the download's own retries would take minutes
            _missing.add(_file_key(name, file, options))
            return None
        return Path(hub.hf_hub_download(name, file, **options))
    except StoreError as error:
        if isinstance(error, _NoAnswer) and is_known(name, file, options):
            return _cached(name, file, options)
        raise
    except Exception as error:  # the network, the Hub's client and its downloader each have their own
        raise StoreError(f"Cannot download {file} of '{name}': {' '.join(str(error).split())[:300]}") from None


def _file_key(name: str, file: str, options: dict[str, Any]) -> tuple[str, str, str]:
    return name, str(options.get("revision")), f"{options.get('subfolder')}/{file}"


def is_known(name: str, file: str, options: dict[str, Any]) -> bool:
    """Return whether the cache holds the file, or the file is known not to exist."""
    return _in_cache(name, file, options) is not None or _file_key(name, file, options) in _missing


def _in_cache(name: str, file: str, options: dict[str, Any]) -> Any:
    inside = "/".join(filter(None, [options.get("subfolder"), file]))
    return hub.try_to_load_from_cache(name, inside, options.get("cache_dir"), options.get("revision"))


def _cached(name: str, file: str, options: dict[str, Any]) -> Path | None:
    found = _in_cache(name, file, options)
    return Path(found) if isinstance(found, str) else None


def _ask(name: str, file: str, options: dict[str, Any]) -> bool:
    """Return whether the Hub has the file. Any other outcome is raised, with its cause."""
    revision = options.get("revision")
    url = hub.hf_hub_url(name, file, subfolder=options.get("subfolder"), revision=revision)
    for pause in (*PAUSES, 0):
        try:
            hub.get_hf_file_metadata(url, token=options.get("token"), timeout=ANSWER_WITHIN)
            return True
        except errors.GatedRepoError:
            raise _NoAnswer(
                f"The model '{name}' is gated. Accept its terms on its page of the Hub, and set HF_TOKEN to a token of "
                "that account."
            ) from None
        except errors.RevisionNotFoundError:
            raise StoreError(f"The model '{name}' has no revision {revision!r}. Check model.model_kwargs.") from None
        except errors.RepositoryNotFoundError:
            raise UnknownModel(
                f"Cannot load the model '{name}': it is no folder, and no public model on the Hub. Check the name, or "
                "set HF_TOKEN if it is private."
            ) from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status == 404:
                return False
            cause = f"answered {status}" + (", too many requests. Setting HF_TOKEN raises the limit" * (status == 429))
        except Exception as error:  # the HTTP client's own
            cause = f"did not answer ({type(error).__name__})"
        time.sleep(pause)
    raise _NoAnswer(f"Cannot get {file} of '{name}': the Hugging Face Hub {cause}.")

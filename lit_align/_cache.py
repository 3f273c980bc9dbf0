"""Where caches live."""

from pathlib import Path


def cache_folder(kind: str) -> Path:
    """Beside the `datasets` cache, so that HF_HOME and HF_DATASETS_CACHE move it too."""
    import datasets

    folder = Path(datasets.config.HF_DATASETS_CACHE) / "lit_align" / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder

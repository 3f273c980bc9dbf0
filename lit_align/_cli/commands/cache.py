"""Show or clear the stored tokens and reference scores."""

import argparse
import time

from lit_align._core.cache import KINDS, Entry, entries, remove_leftovers
from lit_align._core.disk import cache_folder
from lit_align._core.errors import UserError, visible

_DAY = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune", type=float, metavar="DAYS", help="Remove what was last used over DAYS days ago. 0 removes all."
    )


def run(options: argparse.Namespace) -> None:
    if options.prune is not None and not options.prune >= 0:
        raise UserError(f"--prune takes a number of days, 0 or more, not {options.prune:g}.")
    remove_leftovers()
    for kind, title in KINDS.items():
        found = entries(kind)
        print(f"{title}: {_total(found)} in {visible(cache_folder(kind))}")
        if options.prune is None:
            for entry in found:
                used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
                print(f"  {entry.size / 1e6:>10,.1f} MB  last used {used}  {visible(entry.source or entry.name)}")
        else:
            old = [entry for entry in found if entry.used <= time.time() - options.prune * _DAY]
            print(f"  removed {_total([entry for entry in old if entry.remove()])}")


def _total(found: list[Entry]) -> str:
    return f"{len(found):,} {'entry' if len(found) == 1 else 'entries'}, {sum(e.size for e in found) / 1e6:,.1f} MB"

"""The trie view at 100,000 nodes against 1,000, from the cache to the first picture."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import jitviz as jv
from benchmarks.measure import best_times, report
from jitviz.trie.cache import cache_from_rows
from jitviz.views import feed_of, stored
from tests.browser.lab import chromium, new_page

PARENTS = {"one chain": lambda n: n, "branches of 100": lambda n: n if n % 100 else 0}


def show(page: Any, path: Path, cache: jv.TrieCache) -> None:
    path.write_text(stored.page(feed_of(cache), "trie"), encoding="utf-8")
    page.goto(path.as_uri())
    page.wait_for_function("document.querySelector('.jv-trie-run')")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chromium() as browser, new_page(browser) as page:
        for name, parent in PARENTS.items():
            runs = {}
            for size in (1_000, 100_000):
                cache = cache_from_rows((n + 1, parent(n), "aten.mm", 1) for n in range(size))
                runs[str(size)] = partial(show, page, Path(folder) / "trie.html", cache)
            times = best_times(runs, rounds=5, clock=time.perf_counter)
            ratio = times["100000"] / times["1000"]
            report(f"Trie view, first picture at 100,000 nodes: {name}", ratio, at_most=3)


if __name__ == "__main__":
    main()

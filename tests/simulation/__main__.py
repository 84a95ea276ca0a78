"""Runs many schedules, or with --seed replays one and prints its logs."""

import argparse
import multiprocessing
import sys
import traceback
from collections import Counter

from tests.simulation.world import simulate


def attempt(seed):
    try:
        return seed, simulate(seed).counts, None
    except Exception:  # noqa: BLE001 - reported with its seed
        return seed, Counter(), traceback.format_exc(limit=-4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    if options.seed is not None:
        print(simulate(options.seed, verbose=True).digest)
        sys.exit()
    totals = Counter()
    failures = 0
    seeds = range(options.first, options.first + options.schedules)
    with multiprocessing.Pool() as pool:
        for seed, counts, error in pool.imap_unordered(attempt, seeds, 10):
            totals += counts
            if error:
                failures += 1
                print(f"{error}replay with: make simulate ARGS='--seed {seed}'\n", flush=True)
    print(f"{len(seeds)} schedules, {failures} failed")
    print(", ".join(f"{name} {count}" for name, count in sorted(totals.items())))
    sys.exit(bool(failures))

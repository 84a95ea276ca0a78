"""Time and peak memory to plan a whole prompt's transfer at once, by its length."""

import random
import timeit
import tracemalloc
from dataclasses import replace

from pdmesh.bench.transfer import CACHES
from pdmesh.kv.geometry import Geometry, KvDtype, Layout
from pdmesh.kv.leg import Leg, Piece

LENGTHS = [8192, 32768, 131072]
WHOLE = Geometry(16, Layout.NHD, KvDtype.BFLOAT16, (CACHES["large"],))
LEGS = {
    "matching": Leg(WHOLE.split(1), WHOLE.split(1)),
    "TP 1 to 4, staged": Leg(WHOLE.split(1), WHOLE.split(4), staged=True),
    "page size 16 to 64, direct": Leg(WHOLE.split(1), replace(WHOLE, page_size=64).split(1)),
    "TP 1 to 4, slices": Leg(WHOLE.split(1), WHOLE.split(4)),
}


def measure(leg: Leg, num_tokens: int) -> str:
    counts = (side.pages_for(num_tokens) for side in (leg.source, leg.destination))
    source, destination = (random.sample(range(2 * count), count) for count in counts)
    piece = Piece(0, 0, num_tokens, source, destination)
    seconds = min(timeit.repeat(lambda: leg.ranges(leg.routes[0], piece), number=1, repeat=5))
    tracemalloc.start()
    leg.ranges(leg.routes[0], piece)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{seconds * 1e3:.3g} ms, {peak_bytes / 1e6:.3g} MB"


if __name__ == "__main__":
    print(
        "| One route of | " + " | ".join(f"{n:,} tokens" for n in LENGTHS) + " |\n|---|---|---|---|"
    )
    for name, leg in LEGS.items():
        print(f"| {name} | " + " | ".join(measure(leg, n) for n in LENGTHS) + " |")

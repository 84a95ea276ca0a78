"""Each admitted sequence's pages: found in the prefix cache, added, offered to it, and let go.

A pool of all tokens is filled as sequences grow, and can run out. A sequence's need of a window
or state pool has a bound, so it reserves that number, and is never short of those.
"""

from dataclasses import dataclass, field
from itertools import accumulate

from pdmesh.engine.limits import Limits, window_pages
from pdmesh.engine.sequence import Kind, Sequence
from pdmesh.kv.allocator import PageAllocator
from pdmesh.kv.geometry import Geometry
from pdmesh.kv.prefix import count_known, extend_keys
from pdmesh.kv.spans import NO_PAGE, Checkpoint, Span


@dataclass
class _Holding:
    firsts: list[int]
    """By pool, the first page that it still holds."""
    reserved: list[int]
    num_offered: int = 0
    """Pages that the prefix cache has been offered."""
    fork: int = 0
    """Where it leaves the cached KV. A checkpoint there would have let it skip that far."""
    restore_slot: int | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)


class Tables:
    def __init__(self, geometry: Geometry, limits: Limits) -> None:
        self._geometry = geometry
        self._limits = limits
        self._size = geometry.page_size
        self._pools = geometry.pools
        self._paged = [index for index, pool in enumerate(self._pools) if not pool.is_state]
        self._state = geometry.state_pool
        self._reserved = [0] * len(self._pools)
        self._holdings: dict[Sequence, _Holding] = {}
        self.allocators = [PageAllocator(n, limits.cache_allowance) for n in limits.pool_pages]

    def reservation(self, sequence: Sequence) -> list[int]:
        """By pool. A request in transfer has only the slot that its state lands in."""
        limits, counts = self._limits, [0] * len(self._pools)
        chunk = max(1, min(limits.chunk_tokens, sequence.prompt_tokens_pending))
        for index, pool in enumerate(self._pools):
            if pool.is_state:
                counts[index] = 1 if sequence.kind is Kind.RECEIVED else limits.slots_per_request
            elif pool.window:
                length = sequence.num_prompt_tokens
                unread = length - self._first_kept(sequence, index, length) - pool.window + 1
                most = window_pages(
                    self._geometry, pool.window, max(chunk, unread), limits.max_guesses
                )
                counts[index] = min(most, self._geometry.pages_for(sequence.max_cached_tokens))
        return counts

    def _first_kept(self, sequence: Sequence, pool: int, num_computed: int) -> int:
        """A window's earlier tokens stay, if a decode worker with larger pages wants them."""
        first = self._pools[pool].first_live_token(num_computed)
        wanted = sequence.from_tokens[pool : pool + 1] if sequence.kind is Kind.SENT else []
        return min([first, *wanted])

    def _has_room(self, pool: int, count: int) -> bool:
        allocator = self.allocators[pool]
        return self._reserved[pool] + count + allocator.quarantined <= allocator.total

    def _reserve(self, holding: _Holding, pool: int, count: int) -> None:
        self._reserved[pool] += count - holding.reserved[pool]
        holding.reserved[pool] = count

    def _keys(self, sequence: Sequence, num_pages: int) -> list[bytes]:
        return extend_keys(sequence.keys, sequence.tokens, num_pages, self._size, sequence.salt)

    def _known(self, sequence: Sequence, pool: int, first: int, stop: int) -> int:
        """Where the run of cached pages from `first` ends."""
        if not self._limits.prefix_cache:
            return first
        return first + count_known(
            self._keys(sequence, stop)[first:stop], self.allocators[pool].keys
        )

    def cached_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """Pages that computing its prompt here could skip; and if only all-token pools counted."""
        if not self._limits.prefix_cache or sequence.is_scored:
            return 0, 0
        most = (sequence.num_prompt_tokens - 1) // self._size  # The last token gives the logits.
        windows = [pool for pool in self._paged if self._pools[pool].window]
        for pool in set(self._paged) - set(windows):
            most = self._known(sequence, pool, 0, most)
        keys = self._keys(sequence, most)[:most]
        runs = {  # The cached pages that end at each.
            pool: list(accumulate(map(self.allocators[pool].keys.__contains__, keys), _extend_run))
            for pool in windows
        }

        def serves(count: int) -> bool:
            if self._state is not None and keys[count - 1] not in self.allocators[self._state].keys:
                return False
            firsts = (self._first_kept(sequence, p, count * self._size) // self._size for p in runs)
            pairs = zip(runs.values(), firsts, strict=True)
            return all(run[count - 1] >= count - first for run, first in pairs)

        return next(filter(serves, range(most, 0, -1)), 0), most

    def admit(self, sequence: Sequence, headroom: int) -> bool:
        """Gives it what its prompt needs, if that leaves `headroom` pages for others to grow in."""
        reservation, size, length = (
            self.reservation(sequence),
            self._size,
            sequence.num_prompt_tokens,
        )
        if not all(self._has_room(*pair) for pair in enumerate(reservation)):
            return False
        is_received = sequence.kind is Kind.RECEIVED
        count, fork = (0, 0) if is_received else self.cached_prefix(sequence)
        start = length if is_received else max(sequence.num_computed, count * size)
        holding = _Holding([0] * len(self._pools), [0] * len(self._pools), fork=fork * size)
        self._holdings[sequence], sequence.pages = holding, [[] for _ in self._pools]
        for pool in self._paged:
            first = holding.firsts[pool] = self._first_kept(sequence, pool, start) // size
            stop = self._known(sequence, pool, first, length // size) if is_received else count
            shared = self.allocators[pool].share(sequence.keys[first:stop])
            sequence.pages[pool] = [NO_PAGE] * first + shared
        found = [len(pages) * size for pages in sequence.pages]
        end = min(length + 1, sequence.max_cached_tokens)
        if not self.cover(sequence, end, headroom, windows=is_received):
            self.free(sequence)
            return False
        if self._state is not None:
            slots = self.allocators[self._state]
            if count:
                (holding.restore_slot,) = slots.share([sequence.keys[count - 1]])
            sequence.pages[self._state] = slots.allocate(1)
        for pool, reserved in enumerate(reservation):
            self._reserve(holding, pool, reserved)
        if is_received:
            sequence.from_tokens = found
        else:
            sequence.num_computed, sequence.num_cached = start, count * size
        return True

    def seat(self, sequence: Sequence) -> None:
        """Lets a received sequence take checkpoints, unless quarantine has the slots for them."""
        slots = self._limits.slots_per_request
        if self._state is not None and self._has_room(self._state, slots - 1):
            self._reserve(self._holdings[sequence], self._state, slots)

    def cover(self, sequence: Sequence, end: int, headroom: int = 0, windows: bool = True) -> bool:
        """Adds the pages that it lacks for the tokens before `end`, or none."""
        count, missing = -(-end // self._size), {}
        for pool in self._paged:
            lacks, is_window = count - len(sequence.pages[pool]), self._pools[pool].window
            if lacks > 0 and (windows or not is_window):
                missing[pool] = lacks
                if not is_window and self.allocators[pool].available < lacks + headroom:
                    return False
        for pool, lacks in missing.items():
            sequence.pages[pool] += self.allocators[pool].allocate(lacks)
        return True

    def span(self, sequence: Sequence, end: int, num_guesses: int) -> Span:
        """For its next step, which must end with `advance` or `free`."""
        start, holding = sequence.num_computed, self._holdings[sequence]
        if self._state is not None and self._limits.prefix_cache:
            interval = self._limits.track_interval
            spare = holding.reserved[self._state] - 1 - (holding.restore_slot is not None)
            passed = range((end + num_guesses) // interval * interval, start, -interval)
            fork = holding.fork // interval * interval
            chosen = sorted(sorted(passed, key=lambda position: position != fork)[:spare])
            slots = self.allocators[self._state].allocate(len(chosen))
            holding.checkpoints = list(map(Checkpoint, chosen, slots))
        is_prompt = start < sequence.num_prompt_tokens
        state = holding.restore_slot, holding.checkpoints
        return Span(start, end + num_guesses, sequence.pages, is_prompt, num_guesses, *state)

    def is_at_checkpoint(self, position: int) -> bool:
        """Whether one may be taken after this many tokens, or after one more."""
        takes_any = self._state is not None and self._limits.prefix_cache
        return takes_any and (position + 1) % self._limits.track_interval < 2

    def advance(self, sequence: Sequence) -> None:
        """Offers the cache what is now computed, and lets go of what has left a window."""
        holding, size, computed = self._holdings[sequence], self._size, sequence.num_computed
        if self._limits.prefix_cache and computed // size > holding.num_offered:
            keys = self._keys(sequence, computed // size)
            for pool in self._paged:
                for page in range(max(holding.num_offered, holding.firsts[pool]), computed // size):
                    self.allocators[pool].remember(sequence.pages[pool][page], keys[page])
            holding.num_offered = computed // size
        if self._state is not None:
            for position, slot in holding.checkpoints:
                if position <= computed:
                    self.allocators[self._state].remember(slot, sequence.keys[position // size - 1])
            self._release_checkpoints(holding, self.allocators[self._state])
        for pool in self._paged:
            if self._pools[pool].window:
                gone = slice(
                    holding.firsts[pool], self._first_kept(sequence, pool, computed) // size
                )
                self.allocators[pool].release(sequence.pages[pool][gone])
                sequence.pages[pool][gone] = [NO_PAGE] * (gone.stop - gone.start)
                holding.firsts[pool] = gone.stop
                self._reserve(holding, pool, self.reservation(sequence)[pool])

    @staticmethod
    def _release_checkpoints(holding: _Holding, slots: PageAllocator) -> None:
        slots.release(slot for _, slot in holding.checkpoints)
        slots.release([] if holding.restore_slot is None else [holding.restore_slot])
        holding.restore_slot, holding.checkpoints = None, []

    def quarantine(self, sequence: Sequence, pool: int, pages: list[int]) -> None:
        self.allocators[pool].quarantine(pages)
        unsafe = set(pages)
        sequence.pages[pool] = [
            NO_PAGE if page in unsafe else page for page in sequence.pages[pool]
        ]

    def free(self, sequence: Sequence) -> None:
        holding = self._holdings.pop(sequence)
        if self._state is not None:
            self._release_checkpoints(holding, self.allocators[self._state])
        for pool, (allocator, pages) in enumerate(
            zip(self.allocators, sequence.pages, strict=True)
        ):
            # Its end is then evicted before its start, without which the end is of no use.
            allocator.release(page for page in reversed(pages) if page != NO_PAGE)
            self._reserve(holding, pool, 0)
        sequence.pages = []


def _extend_run(run: int, is_cached: int) -> int:
    return run + 1 if is_cached else 0

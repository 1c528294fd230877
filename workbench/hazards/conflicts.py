"""For each kernel, the latest in each chain that it conflicts with. Earlier ones in that chain precede that one."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from workbench.hazards.clocks import Order
from workbench.hazards.graph import Graph
from workbench.hazards.ranges import Range, first_overlap

__all__: list[str] = []

READ, WRITE, FREE = "read", "write", "free"


class Access(NamedTuple):
    node: int
    way: str
    located: Range
    """In its heap, if it has one."""
    given: Range


class Track:
    """One chain's reads, or its writes, of one buffer or heap."""

    __slots__ = "accesses bounds chain end last last_node missed nodes racing start strided".split()  # noqa: SIM905

    def __init__(self, chain: int) -> None:
        self.chain, self.start, self.end = chain, 2**62, 0
        self.accesses = array("i")
        self.bounds, self.nodes = array("q", [0]), [-1]  # the latest to touch from each bound to the next
        self.strided: dict[Range, int] = {}  # likewise, oldest first
        self.last: Range | None = None
        self.last_node = -1
        self.missed: set[Range] = set()  # strided ranges that are known to meet nothing here
        self.racing: list[int] = []  # later accesses that race with one here

    def add(self, number: int, node: int, span: Range) -> None:
        self.accesses.append(number)
        self.start, self.end = min(self.start, span.start), max(self.end, span.end)
        self.last, self.last_node = span, node
        if self.missed and span not in self.strided:
            self.missed.clear()
        if span.count > 1:
            self.strided.pop(span, None)
            self.strided[span] = node
            return
        first, last = bisect_left(self.bounds, span.start), bisect_right(self.bounds, span.stop)
        self.nodes[first:last] = node, self.nodes[last - 1]
        self.bounds[first:last] = array("q", (span.start, span.stop))

    def latest_among_strides(self, span: Range) -> int:
        if span in self.missed:
            return -1
        start, end, bounds = span.start, span.end, self.bounds
        places = range(bisect_right(bounds, start) - 1, bisect_left(bounds, end))
        runs = sorted(((self.nodes[place], place) for place in places if self.nodes[place] >= 0), reverse=True)
        found = next((node for node, at in runs if first_overlap(span, Range.of("", *bounds[at : at + 2]))), -1)
        for other in reversed(self.strided):
            if self.strided[other] <= found:
                break
            if other.start < end and start < other.end and first_overlap(span, other):
                return self.strided[other]
        if found < 0:
            self.missed.add(span)
        return found


class Conflicts:
    def __init__(self, graph: Graph, order: Order) -> None:
        self.accesses: list[Access] = []
        self.needs: list[Collection[int]] = [()] * len(graph.commands)
        self._tracks: dict[str, dict[tuple[str, int], Track]] = defaultdict(dict)
        self._writing: dict[str, list[Track]] = defaultdict(list)
        schedule, same = graph.schedule, dict[Range, Range]()
        for node in graph.work:
            command, first = graph.commands[node], len(self.accesses)
            whole = [Range.of(command.name, 0, schedule.buffers[command.name].size)] if command.kind == "free" else ()
            for way, spans in ((READ, command.reads), (WRITE, command.writes), (FREE, whole)):
                for span in spans:
                    if span.stop > span.start:
                        located = schedule.located(span) if schedule.heaps else span
                        self.accesses.append(Access(node, way, same.setdefault(located, located), span))
            own = order.chains[node]
            self.needs[node] = self._search(first, order.clocks[node], -1 if command.stream in schedule.metal else own)
            for number in range(first, len(self.accesses) if command.kind == "kernel" else first):
                self._note(number, own)

    def tracks(self) -> Iterator[tuple[str, str, Track]]:
        """With the buffer or heap, and the way."""
        return ((memory, way, track) for memory, listed in self._tracks.items() for (way, _), track in listed.items())

    def _search(self, first: int, clock: dict[int, int], skipped: int) -> list[int]:
        """This runs millions of times, so a track's commonest cases are spelled out here."""
        latest: dict[int, int] = {}
        for number in range(first, len(self.accesses)):
            _, way, span, _ = self.accesses[number]
            start, end, dense = span.start, span.end, span.count == 1
            for track in self._writing[span.buffer] if way == READ else self._tracks[span.buffer].values():
                if track.start >= end or start >= track.end or (chain := track.chain) == skipped:
                    continue
                if track.last is span:
                    found = track.last_node
                elif dense and not track.strided:
                    low = bisect_right(bounds := track.bounds, start)
                    if (high := bisect_left(bounds, end, low)) == low:
                        found = track.nodes[low - 1]
                    else:
                        found = max(track.nodes[low - 1 : high])
                else:
                    found = track.latest_among_strides(span)
                if found >= 0:
                    if chain not in latest or found > latest[chain]:
                        latest[chain] = found
                    if chain not in clock or found > clock[chain]:
                        track.racing.append(number)
        return list(latest.values())

    def _note(self, number: int, chain: int) -> None:
        node, way, span, _ = self.accesses[number]
        if (track := self._tracks[span.buffer].get((way, chain))) is None:
            track = self._tracks[span.buffer][way, chain] = Track(chain)
            if way == WRITE:
                self._writing[span.buffer].append(track)
        track.add(number, node, span)

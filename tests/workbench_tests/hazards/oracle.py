"""Brute force: bytes as sets, and order by trying whether one command can start while another is held back."""

import random

import networkx as nx

from workbench.hazards import Schedule

SIZE = 48


def random_schedule(seed, *, metal=False, values=False, length=40):
    dice = random.Random(seed)
    buffers = {"a": {"size": SIZE, "tracked": dice.random() < 0.5}, "b": {"size": SIZE, "heap": "h"}}
    schedule = Schedule(buffers | {"c": {"size": SIZE, "heap": "h", "offset": 24}}, {"h": 2 * SIZE})
    streams = [0, 1, 2, *([] if metal or dice.random() < 0.7 else ["host"])]

    def span():
        start, size, stride = dice.randrange(20), dice.randint(1, 6), dice.randint(1, 7)
        return (dice.choice("abc"), start, start + size, *dice.choice([(), (stride, dice.randint(1, 4))]))

    encoding = set()
    for number in range(length):
        stream, roll = dice.choice(streams), dice.random()
        if roll < 0.35:
            (schedule.signal if roll < 0.2 else schedule.wait)(
                stream, dice.choice("ef"), dice.randint(1, 3) if values else None
            )
            encoding.discard(stream)
        elif metal and roll < 0.38:
            schedule.command_buffer(stream)
            encoding.discard(stream)
        elif metal and (stream not in encoding or roll < 0.48):
            schedule.encoder(stream, concurrent=dice.random() < 0.5)
            encoding.add(stream)
        elif metal and roll < 0.52:
            schedule.barrier(stream)
        elif metal and roll < 0.68:
            dice.choice([schedule.update_fence, schedule.wait_fence])(stream, f"fence {stream}")
        else:
            reads, writes = ([span() for _ in range(dice.randint(0, 2))] for _ in "rw")
            schedule.kernel(stream, f"k{number}", dice.randint(1, 9), reads=reads, writes=writes)
    return schedule


def bytes_of(schedule, span):
    buffer = schedule.buffers[span.buffer]
    places = (
        buffer.offset + place + n * span.stride for place in range(span.start, span.stop) for n in range(span.count)
    )
    return {(buffer.heap or span.buffer, place) for place in places}


def conflicts(schedule):
    """(first, second, kind, memory), once for each pair of ranges."""
    accesses = [
        (place, way, bytes_of(schedule, span))
        for place, one in enumerate(schedule.commands)
        for way, spans in (("read", one.reads), ("write", one.writes))
        for span in spans
    ]
    return [
        (i, j, f"{later} after {earlier}", next(iter(ours & theirs))[0])
        for i, earlier, ours in accesses
        for j, later, theirs in accesses
        if i < j and "write" in (earlier, later) and ours & theirs
    ]


class Machine:
    def __init__(self, schedule):
        self.schedule, self.commands = schedule, schedule.commands
        self.encoder, self.buffer, opened, buffers = [], [], {}, {}
        for place, one in enumerate(self.commands):
            if one.kind in ("encoder", "command_buffer", "signal", "wait"):
                opened[one.stream] = place if one.kind == "encoder" else None
            if one.kind == "command_buffer":
                buffers[one.stream] = place
            self.encoder.append(opened.get(one.stream))
            self.buffer.append(buffers.get(one.stream))
        self.before = [{i for i in range(j) if self.holds(i, j)} for j in range(len(self.commands))]

    def holds(self, i, j):
        first, second = self.commands[i], self.commands[j]
        if first.stream == "host" or (first.stream == second.stream and first.stream not in self.schedule.metal):
            return True
        if first.stream != second.stream or self.buffer[i] != self.buffer[j]:
            return False
        if first.kind == "wait" or second.kind == "signal":
            return True
        if self.encoder[i] is None or self.encoder[i] != self.encoder[j]:
            return False
        serial = self.commands[self.encoder[i]].name == "serial"
        return serial or first.kind in ("barrier", "wait_fence") or second.kind in ("barrier", "update_fence")

    def signals(self, j):
        """Those of which one must have run; or None if the wait orders nothing."""
        wait = self.commands[j]
        kind = {"wait": "signal", "wait_fence": "update_fence"}.get(wait.kind)
        same = [i for i, one in enumerate(self.commands) if (one.kind, one.name) == (kind, wait.name)]
        if wait.value is not None:
            return [i for i in same if self.commands[i].value >= wait.value] or None
        latest = [i for i in same if i < j][-1:]
        return latest if latest and (kind == "signal" or self.encoder[latest[0]] != self.encoder[j]) else None

    def run(self, held=None):
        done, signals = set(), [self.signals(j) for j in range(len(self.commands))]
        while more := {
            j
            for j, before in enumerate(self.before)
            if j not in done and j != held and before <= done and (signals[j] is None or done.intersection(signals[j]))
        }:
            done |= more
        return done

    def races(self, *, tracking):
        without = [self.run(held) if one.kind == "kernel" else None for held, one in enumerate(self.commands)]

        def tracked(i, j, memory):
            one_queue = self.commands[i].stream == self.commands[j].stream
            return tracking and self.schedule.is_tracked(memory) and one_queue and self.encoder[i] != self.encoder[j]

        return sorted(
            (i + 1, j + 1, kind)
            for i, j, kind, memory in conflicts(self.schedule)
            if j in without[i] and i in without[j] and not tracked(i, j, memory)
        )


def needed_order(schedule):
    """Of the kernels, by name: streams in order, the host before all later, and conflicts as submitted."""
    graph, kernels = nx.DiGraph(), [(place, one) for place, one in enumerate(schedule.commands) if one.kind == "kernel"]
    graph.add_nodes_from((one.name, {"stream": one.stream}) for _, one in kernels)
    graph.add_edges_from(
        (a.name, b.name) for i, a in kernels for j, b in kernels if i < j and a.stream in (b.stream, "host")
    )
    graph.add_edges_from((schedule.commands[i].name, schedule.commands[j].name) for i, j, *_ in conflicts(schedule))
    return graph

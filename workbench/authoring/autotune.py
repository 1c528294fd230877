"""`wb.autotune`: a launcher that tunes itself at its first call for each range of sizes, and remembers the winner."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from jit_kernels.internal import autocast_disabled, backends, environment_key, tuned
from workbench._util.tables import Table, TableDisplay, format_time
from workbench._util.torch_private import disable_dispatch_modes, disable_dynamo
from workbench.authoring.fingerprint import Fingerprint, describe_kernel, digest_of
from workbench.authoring.search import Constraints, SearchSpace, Trials
from workbench.authoring.tune import Tuning, publish_best, run_trials
from workbench.authoring.winner_cache import Entry, StoredWinner, WinnerCache
from workbench.errors import InputError
from workbench.measure.bench import device_of
from workbench.measure.expected import CheckOptions, Expected, Function, run_reference, storage_ids
from workbench.measure.grid import label_of
from workbench.measure.tensors import as_bits, clone_tree, tensor_leaves, touched_bytes
from workbench.measure.timings import MIN_ROUNDS


def autotune(
    fn: Function,
    reference: Function,
    grid: Mapping[str, Iterable[Any]],
    *,
    constraints: Constraints = (),
    seconds: float | None = None,
    ulps: float | None = None,
    relative: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    mutates: Collection[int | str] = (),
) -> "Autotuned":
    """Returns a function that calls `fn` with the fastest right choice for its inputs.

    The first call in each range of sizes runs `wb.tune`'s search on copies of its inputs. The winner is kept on disk
    for this code, card, dtype and range, and is checked against `reference` at each new shape. With no GPU, the first
    choice that passes is used, and nothing is kept.

    Args:
        grid, constraints, seconds: as in `wb.tune`.
        mutates: the names or positions of the inputs that `fn` changes in place.
        ulps, relative, atol, rtol: as in `wb.check`.
    """
    if not (callable(fn) and callable(reference)):
        raise InputError("fn and reference must be functions, as in wb.autotune(launch, reference, grid).")
    space = SearchSpace(grid, constraints, seconds)
    if isinstance(mutates, str) or not isinstance(mutates, Collection):
        raise InputError(f"mutates is {mutates!r}; give a list of the names or positions of inputs.")
    return Autotuned(fn, reference, space, CheckOptions(ulps, relative, (), atol, rtol), list(mutates))


class Autotuned(tuned.Dispatcher, TableDisplay):
    """What `wb.autotune` returns. Call it without the grid's keywords; print it for its winners.

    Attributes:
        fn: the launcher itself.
        tunings: the result of each search that this process ran, by its range of sizes.
    """

    _fingerprint: Fingerprint

    def __init__(
        self, fn: Function, reference: Function, space: SearchSpace, options: CheckOptions, mutates: Sequence[int | str]
    ) -> None:
        super().__init__(fn, space.axes, space.constraints)
        self._reference, self._space, self._options, self._mutates = reference, space, options, mutates
        self._start_afresh(Fingerprint(fn))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if not self._fingerprint.is_current():
            self._refresh()
        return super().__call__(*args, **keywords)

    def __deepcopy__(self, memo: object) -> "Autotuned":
        return self

    @property
    def winners(self) -> list[tuned.Winner]:
        """The `card`, `inputs` and `choice` of each, for today's code: those on disk, and those of this process."""
        return [winner for winner, _ in self._winners_in(self._entries())]

    def safe_winners(self) -> tuple[list[tuned.Winner], list[str]]:
        """Those that were never seen to be wrong with their dtypes, for use with no check; and why others were."""
        entries, safe, doubts = self._entries(), [], dict[str, None]()
        for winner, stored in self._winners_in(entries):
            alike = (each for each in entries if tuned.dtypes_in(each.inputs) == tuned.dtypes_in(winner.inputs))
            if failure := next((each for each in alike if stored.choice in each.wrong), None):
                doubts[f"{label_of(winner.choice)} is wrong for some of ({failure.inputs})."] = None
            else:
                safe.append(winner)
        return safe, list(doubts)

    def table(self) -> Table:
        """Lists the winners."""
        winners = self._winners_in(self._entries())
        rows = [
            [each.inputs, each.card or "no GPU", label_of(each.choice), format_time(us) if each.card else ""]
            for each, us in ((each, stored.microseconds or 0) for each, stored in winners)
        ]
        notes = ["Nothing is tuned yet: call it."] * (not rows)
        if not all(each.card for each, _ in winners):
            notes.append("With no GPU, the choice is the first that passed the check, and is not kept.")
        return Table(f"{self.__name__}, autotuned", ["inputs", "card", "choice", "time when tuned"], rows, notes)

    @disable_dynamo
    def choose(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuned.Choice:
        """Returns a choice that has passed the check on these inputs."""
        values = (*args, *keywords.values())
        if any(tensor.is_meta for tensor in tensor_leaves(values)):
            raise InputError(f"{self.__name__} cannot be tuned on meta tensors. An op from wb.define_op takes them.")
        device, news = device_of(values), Entry(card=tuned.card_of(values), inputs=self._range_of(args, keywords))
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InputError(f"{self.__name__} cannot be tuned while a CUDA graph is captured. Call it once before.")
        self._refresh()
        options = replace(self._options, mutates=self._mutated_positions(len(args), list(keywords)))
        fn, reference = (_by_position(each, len(args), list(keywords)) for each in (self.fn, self._reference))
        trials, is_allowed = Trials(fn, {}), tuned.allowed_for(self.fn, self.constraints, args, keywords)
        with _apart_from_the_caller(device), ExitStack() as lock:
            expected = run_reference(reference, _telling_copies(values, options.mutates), options, in_float64=True)
            if not (label := self._known_winner(news, trials, expected, is_allowed)) and news.card:
                lock.enter_context(self._cache.tuning_alone())  # another process may have tuned while this one waited
                label = self._known_winner(news, trials, expected, is_allowed)
            if not label:
                trials.choices = self._space.choices_for(self.fn, args, keywords)
                label = self._new_winner(news, trials, expected)
            news.wrong = [_as_text(trials.choices[each]) for each in trials.wrong()]
            self._remember(news)
        self._fingerprint.ignore_changed_settings()
        return trials.choices[label]

    def _mutated_positions(self, count: int, keywords: Sequence[str]) -> list[int]:
        """Among the inputs of a call that has `count` of them by position, and then these keywords."""
        parameters = self.__signature__.parameters.values() if hasattr(self, "__signature__") else ()
        names = [each.name for each in parameters if each.kind != each.VAR_KEYWORD]
        given = [*names[:count], *[""] * (count - len(names)), *keywords]
        if not all(key in [*names, *keywords, *range(max(count, len(names)))] for key in self._mutates):
            listed = ", ".join(dict.fromkeys([*names, *keywords])) or f"there are {count}"
            raise InputError(f"mutates is {self._mutates!r}; give the names or positions of inputs: {listed}.")
        wanted = [names[key] if isinstance(key, int) and count <= key < len(names) else key for key in self._mutates]
        return [
            position
            for position, name in enumerate(given)
            if name in wanted or (position < count and position in wanted)
        ]

    def _known_winner(self, news: Entry, trials: Trials, expected: Expected, is_allowed: Function) -> str | None:
        """What really ran also covers a source that the fingerprint cannot reach, as one that `fn` loads itself."""
        for winner in self._entry(news.card, news.inputs).winners:
            if (choice := self._in_grid(winner)) and is_allowed(choice) and label_of(choice) not in trials.errors:
                trials.choices[label := label_of(choice)] = choice
                with backends.record_backends() as ran:
                    is_right = trials.passes(label, expected)
                if is_right and _digest(ran) == winner.sources:
                    return label
        return None

    def _new_winner(self, news: Entry, trials: Trials, expected: Expected) -> str:
        if news.card:
            options = {"title": f"Tuning {self.__name__} for {news.inputs}", "rounds": MIN_ROUNDS}
            tuning = run_trials(trials, expected, partial(clone_tree, expected.inputs), self._space.seconds, options)
            self.tunings[news.inputs] = tuning
            publish_best(f"{self.__name__}({news.inputs})", tuning)
            microseconds = tuning.benchmark[label := next(iter(tuning.choices))].time.median
        else:
            label, microseconds = _first_right(trials, expected), None
        with backends.record_backends() as ran:
            trials.candidate(label)(*clone_tree(expected.inputs))
        choice = _as_text(trials.choices[label])
        news.winners = [StoredWinner(choice=choice, sources=_digest(ran), microseconds=microseconds)]
        return label

    def _remember(self, news: Entry) -> None:
        if news.winners or news.wrong:
            key = news.card, news.inputs
            self._own[key] = self._own.get(key, news).merged(news)
            if news.card:
                with self._cache.tuning_alone():
                    self._cache.add(news)

    def _entry(self, card: str, inputs: str) -> Entry:
        stored = self._cache.read(card, inputs)
        return stored.merged(self._own.get((card, inputs), stored))

    def _entries(self) -> list[Entry]:
        self._refresh()
        entries = {(each.card, each.inputs): each for each in self._cache.entries()}
        entries |= {key: entries.get(key, own).merged(own) for key, own in self._own.items()}
        return list(entries.values())

    def _winners_in(self, entries: Sequence[Entry]) -> list[tuple[tuned.Winner, StoredWinner]]:
        return [
            (tuned.Winner(entry.card, entry.inputs, choice), stored)
            for entry in entries
            for stored in entry.winners
            if (choice := self._in_grid(stored))
        ]

    def _in_grid(self, winner: StoredWinner) -> dict[str, Any] | None:
        axes = self._space.axes
        choice = {name: value for name in axes for value in axes[name] if str(value) == winner.choice.get(name)}
        return choice if len(choice) == len(axes) else None

    def _refresh(self) -> None:
        """After any change, each shape is checked again. Only other code loses the winners."""
        if (fingerprint := Fingerprint(self.fn)).digest != self._fingerprint.digest:
            self._start_afresh(fingerprint)
        elif not self._fingerprint.is_current():
            self._fingerprint = fingerprint
            self._choices.clear()

    def _start_afresh(self, fingerprint: Fingerprint) -> None:
        space = self._space
        grid = {name: list(map(str, values)) for name, values in space.axes.items()}
        search = grid, [Fingerprint(each).digest for each in space.constraints], space.seconds, self._options
        self._fingerprint = fingerprint
        self._cache = WinnerCache(self.__name__, (fingerprint.digest, search, environment_key()))
        self._own: dict[tuple[str, str], Entry] = {}
        self.tunings: dict[str, Tuning] = {}
        self._choices.clear()


def _telling_copies(values: Sequence[Any], mutated: Collection[int]) -> Any:
    """A tensor of one value, as in a warm-up on zeros, would let a wrong choice pass. So its copy gets others."""
    copies = clone_tree(values)
    written = storage_ids(tensor_leaves([copies[position] for position in mutated]))
    for tensor in tensor_leaves(copies):
        tensor.requires_grad_(False)
        is_free = touched_bytes(tensor) == tensor.nbytes and not storage_ids([tensor]) & written
        if tensor.is_floating_point() and tensor.numel() > 1 and is_free:
            bits = as_bits(tensor)
            if bits.min() == bits.max():
                tensor.copy_(torch.rand(tensor.shape, device=tensor.device) + 0.5)
    return copies


def _as_text(choice: tuned.Choice) -> dict[str, str]:
    return {name: str(value) for name, value in choice.items()}


def _by_position(function: Function, count: int, names: Sequence[str]) -> Function:
    """The checker passes every input by position."""
    if not names:
        return function
    return lambda *values, **choice: function(
        *values[:count], **dict(zip(names, values[count:], strict=True)), **choice
    )


def _first_right(trials: Trials, expected: Expected) -> str:
    for label in trials.choices:
        if label not in trials.errors and trials.passes(label, expected):
            return label
    raise trials.nothing_is_right()


def _digest(ran: backends.BackendsRun) -> str:
    return digest_of(sorted({digest_of(describe_kernel(kernel)) for kernel in ran.kernels}))


@contextmanager
def _apart_from_the_caller(device: torch.device) -> Iterator[None]:
    """The caller's modes must not change the search, nor the search the caller's random numbers."""
    forked = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with disable_dispatch_modes(), forked, torch.inference_mode(False), torch.no_grad(), autocast_disabled():
        yield

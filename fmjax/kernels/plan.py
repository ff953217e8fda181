"""The plan of some batches: each one's distinct features, and the slot of every entry among them.

It follows from the rows, their order and the batch size alone. So batches that stay the same are
planned once, in the first epoch, and the later epochs read the plan from end to end.
"""

import weakref
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fmjax.kernels import layout, threads
from fmjax.kernels.builder import Compiled, Int, Kernel, Variable
from fmjax.rows import Rows

ROWS_AHEAD, ENTRIES_AHEAD = 16, 192  # prefetch distances
SPARE = 256  # elements after an array's last, which a prefetch may take an address from
# A batch's record in the directory. The last counts the slots, and is 0 until it is planned.
FIRST_ENTRY, FIRST_SLOT, SLOTS, RECORD = range(4)


class Form(NamedTuple):
    """What the code that writes or reads a plan depends on.

    Attributes:
        own_parts: the parts of a row that each thread owns.
        wide: slots take 32 bits and not 16.
    """

    own_parts: int
    ragged: bool
    valued: bool
    wide: bool


class BatchPlan:
    """The plan of the batches of one order of the rows. Each thread has the plan of its own parts.

    Attributes:
        most_slots: that a thread may need for one batch. Slot 0 is for entries of value 0.
        private: each thread's arrays, by the names that `PlanView` takes.
    """

    def __init__(self, rows: Rows, batch_size: int, parts: layout.Parts, thread_count: int) -> None:
        self.batch_size, self.parts = batch_size, parts
        own = parts.count // thread_count
        self._cuts = [parts.cuts[t * own : (t + 1) * own + 1] for t in range(thread_count)]
        self._layout = _layout(rows, batch_size, parts, thread_count)
        self._most_entries = entries = self._entries(rows) * (4 + (rows.starts is not None)) // 4
        self.most_slots = min(entries, rows.features) + 1
        self.form = Form(
            own, rows.starts is not None, rows.values is not None, self.most_slots >= 2**16
        )
        self._slot_of = np.zeros(rows.features, _slot_type(self.form))
        self._scratch = [np.zeros(entries + SPARE, np.int32) for _ in self._cuts]
        self._rows: Callable[[], Rows | None] = lambda: None
        self.order = np.zeros(0, np.int64)
        self._allocate(0, 0)

    def suits(self, rows: Rows, *sizes: Any) -> bool:
        """Whether its memory can serve in place of `BatchPlan(rows, *sizes)`."""
        return self._layout == _layout(rows, *sizes) and self._entries(rows) <= self._most_entries

    def arrange(self, rows: Rows, order: np.ndarray) -> None:
        """Cut the rows `order` into batches. If they are not those of before, none is planned."""
        if rows is self._rows() and np.array_equal(order, self.order):
            return
        self._rows, self.order = weakref.ref(rows), np.ascontiguousarray(order, np.int64)
        entries = int(rows.lengths[order].sum()) if self.form.ragged else 0
        if len(order) > self._capacity[0] or entries > self._capacity[1]:
            self._allocate(len(order) * 9 // 8, entries * 9 // 8)
        for arrays in self.private:
            arrays["directory"][:] = arrays["filled"][:] = 0

    def make(self, rows: Rows, batches: np.ndarray) -> None:
        """Plan those of these batches that are not planned yet."""
        missing = batches[self.private[0]["directory"][batches * RECORD + SLOTS] == 0]
        if not len(missing):
            return
        common = layout.Entries.arguments(rows) | self.arguments(missing)
        common["slot_of"] = self._slot_of
        works = [
            _planner(self.form).bind(**common, **arrays, cuts=cuts, scratch=scratch)
            for arrays, cuts, scratch in zip(self.private, self._cuts, self._scratch, strict=True)
        ]
        threads.run_on(len(works), lambda thread: works[thread](thread))

    def arguments(self, batches: np.ndarray) -> dict[str, Any]:
        """What all threads' `PlanView` takes, to go through these batches."""
        return {
            "order": self.order,
            "length": len(self.order),
            "batch_size": self.batch_size,
            "batches": batches,
            "steps": len(batches),
        }

    def _entries(self, rows: Rows) -> int:
        """The most that a thread may have in one batch."""
        if rows.starts is None:
            return self.batch_size * max(int(cuts[-1] - cuts[0]) for cuts in self._cuts)
        longest = min(self.batch_size, len(rows))
        return int(np.partition(rows.lengths, -longest)[-longest:].sum())

    def _allocate(self, rows: int, ragged_entries: int) -> None:
        """For the worst case. Pages that are never written take no memory."""
        self._capacity = rows, ragged_entries
        self.private = [
            _arrays(self.form, rows, self.batch_size, ragged_entries, cuts) for cuts in self._cuts
        ]


def _layout(rows: Rows, batch_size: int, parts: layout.Parts, thread_count: int) -> tuple:
    shape = rows.ids.shape[1:], rows.values is None, rows.features
    return *shape, batch_size, parts.cuts.tolist(), thread_count


_KEPT: ContextVar[Any] = ContextVar("kept plans", default=None)


@contextmanager
def keeping_plans(kept: MutableMapping[Rows, BatchPlan]) -> Iterator[None]:
    """Within it, a fit takes the plan of its rows from `kept`, and leaves it there for the next."""
    token = _KEPT.set(kept)
    try:
        yield
    finally:
        _KEPT.reset(token)


def plan_for(rows: Rows, last: BatchPlan | None, *sizes: Any) -> BatchPlan:
    """A kept plan of these rows, or the `last` one's memory, or `BatchPlan(rows, *sizes)`."""
    kept = {} if _KEPT.get() is None else _KEPT.get()
    plan = last or kept.get(rows)
    kept[rows] = plan = plan if plan and plan.suits(rows, *sizes) else BatchPlan(rows, *sizes)
    return plan


def _slot_type(form: Form) -> Any:
    return np.uint32 if form.wide else np.uint16


def _arrays(form: Form, rows: int, batch_size: int, entries: int, cuts: np.ndarray) -> dict:
    entries = entries if form.ragged else rows * int(cuts[-1] - cuts[0])
    batches = -(-rows // batch_size)
    return {
        "directory": np.zeros(batches * RECORD, np.int64),
        "filled": np.zeros(2, np.int64),
        "entry_slot": np.empty(entries + SPARE, _slot_type(form)),
        "entry_value": np.empty(entries + SPARE, np.float32) if form.valued else None,
        "slot_id": np.zeros(entries + batches + SPARE, np.int32),
        "bounds": np.empty(rows * len(cuts), np.int32) if form.ragged else cuts.astype(np.int32),
    }


class PlanView:
    """A kernel's view of its thread's plan. After `enter`, the arrays begin with that batch.

    Attributes:
        entry_slot, entry_value: the thread's entries, example by example.
        slot_id: the feature in each slot.
        first, examples, slots: the batch's place in the order, and its sizes.
    """

    def __init__(self, k: Kernel, form: Form) -> None:
        self.k, self.form = k, form
        like = _arrays(form, 0, 1, 0, np.zeros(1, np.int64))
        self.order, self.batches, self.directory = (
            k.integers(name, like["filled"]) for name in ("order", "batches", "directory")
        )
        self.length, self.batch_size, self.steps = map(k.integer, ["length", "batch_size", "steps"])
        self.bounds, self._entry_slot, self._slot_id = (
            k.integers(name, like[name]) for name in ("bounds", "entry_slot", "slot_id")
        )
        self._entry_value = k.table("entry_value", like["entry_value"]).columns

    def enter(self, step: Int) -> None:
        record = self.batches[step] * RECORD
        self.first = self.batches[step] * self.batch_size
        self.examples = (self.length - self.first).at_most(self.batch_size)
        entry = self.directory[record + FIRST_ENTRY]
        self.entry_slot = self._entry_slot.starting_at(entry)
        self.entry_value = self._entry_value and self._entry_value.starting_at(entry)
        self.slot_id = self._slot_id.starting_at(self.directory[record + FIRST_SLOT])
        self.slots = self.directory[record + SLOTS]
        following = self.batches[(step + 1).at_most(self.steps - 1)] * RECORD
        self._next_slot_id = self._slot_id.starting_at(self.directory[following + FIRST_SLOT])
        self._next_slots = self.directory[following + SLOTS]

    def next_feature(self, slot: Int) -> Int:
        """The feature in a slot of the next batch, or in its last."""
        return self._next_slot_id[slot.at_most(self._next_slots - 1)]

    def row(self, i: Int) -> Int:
        """The row of the batch's example i. Past the last, it is the last."""
        return self.order[self.first + i.at_most(self.examples - 1)]

    def bounds_of(self, i: Int) -> list[Int]:
        """Where in example i's row each of the thread's parts begins, and where the last ends."""
        count = self.form.own_parts + 1
        at = (self.first + i) * count if self.form.ragged else 0
        return [self.bounds[at + p] for p in range(count)]


@cache
def _planner(form: Form) -> Compiled:
    k = Kernel()
    plan, data = PlanView(k, form), layout.Entries(k, form.ragged, form.valued)
    filled, cuts = (k.integers(name, np.zeros(1, np.int64)) for name in ("filled", "cuts"))
    scratch = k.integers("scratch", np.zeros(1, np.int32))
    slot_of = k.integers("slot_of", np.zeros(1, _slot_type(form)))
    with k.loop(0, plan.steps) as step:
        record = plan.batches[step] * RECORD
        plan.directory[record + FIRST_ENTRY] = filled[0]
        plan.directory[record + FIRST_SLOT] = filled[1]
        plan.enter(step)
        entries = _copy_batch(k, plan, data, cuts, scratch)
        slots = _assign_slots(k, plan, scratch, entries, slot_of)
        plan.directory[record + SLOTS] = slots
        filled[0], filled[1] = filled[0] + entries, filled[1] + slots
    return k.finish()


def _copy_batch(k: Kernel, plan: PlanView, data: layout.Entries, cuts: Any, scratch: Any) -> Int:
    """Copy the thread's ids to `scratch` and its values to the plan, and return their number."""
    filled, count = Variable(k, 0), plan.form.own_parts + 1
    with k.loop(0, plan.examples) as i:
        ahead, row = plan.row(i + ROWS_AHEAD), plan.row(i)
        start, end = data.span(row)
        if plan.form.ragged:  # `cuts` are ids, and a row's ids ascend
            data.starts.prefetch(plan.row(i + 2 * ROWS_AHEAD))
            data.prefetch(*data.span(ahead))
            limits, below = [cuts[p] for p in range(count)], [Variable(k, 0) for _ in range(count)]
            with k.loop(start, end) as entry:
                for limit, total in zip(limits, below, strict=True):
                    total.set(total.get() + (data.ids[entry] < limit))
            for p, total in enumerate(below):
                plan.bounds[(plan.first + i) * count + p] = total.get()
        else:
            data.prefetch(*(data.span(ahead)[0] + cuts[p] for p in (0, count - 1)))
        low, *_, high = plan.bounds_of(i)
        for source, target in [(data.ids, scratch), (data.values, plan.entry_value)]:
            if source is not None:
                k.copy(target, filled.get(), source, start + low, high - low)
        filled.set(filled.get() + high - low)
    return filled.get()


def _assign_slots(k: Kernel, plan: PlanView, ids: Any, entries: Int, slot_of: Any) -> Int:
    """Give each id its slot, without a branch, and return the number of slots."""
    slots = Variable(k, 1)
    plan.slot_id[0] = 0
    with k.loop(0, entries) as entry:
        slot_of.prefetch(ids[entry + ENTRIES_AHEAD])
        feature, free = ids[entry], slots.get()
        known = slot_of[feature]
        real = k.is_nonzero(plan.entry_value.load(entry)) if plan.entry_value else Int(k.b, 1)
        new = known.equals(0) & real
        slot = known + new * free
        slot_of[feature], plan.slot_id[free] = slot, feature
        plan.entry_slot[entry] = slot * real
        slots.set(free + new)
    with k.loop(1, slots.get()) as slot:
        slot_of[plan.slot_id[slot]] = 0
    return slots.get()

"""The native side of the thread pool, written in the kernel language.

For each step the caller hands every thread an equal run of tasks. A thread takes tasks from the
front of its own run, then from the back of the others'. The step ends when its tasks are done, not
when its threads arrive, so a worker that is asleep or off its core holds nobody up.
"""

from __future__ import annotations

from abut.lang import I32, INDEX, Builder, Cpu, Expr, Pointer, kernel, maximum, minimum, select

# Words of a record, which describes a step or a part of one.
FUNCTION, WORDS, FIRST, STOP, THREADS, NANOSECONDS = range(6)
RECORD_WORDS = 6
NANOSECONDS_PER_CALL = 50_000_000  # after which Python gets to handle Ctrl-C

# Words of the pool's state. Those that different threads write lie 128 bytes apart.
BUSY, WORKERS, NAP_LOCK = 0, 1, 2
_RECORD, _BASES, _SCRATCH, _SCRATCH_STRIDE, _SERIAL, _TEAM = range(16, 22)
_DONE = 32
SEATS = 48

# Words of a thread's seat. Its run is one word of three fields, from the lowest: the next task,
# the last task plus one, and the size of the team, which keeps out a thread that is not in it.
_RUN, _ASLEEP, LOCK, STATE, NUMBER = 0, 16, 17, 18, 19
SEAT_WORDS = 32
_FIELD_BITS = 26
MOST_TASKS = (1 << _FIELD_BITS) - 1

_SPINS = 12_000  # a few hundred microseconds: longer than the gap between calls in a loop
_NAP_MICROSECONDS = 50


@kernel
def launch(k: Builder) -> None:
    """launch(state, records, position, count, bases, scratch, scratch_stride, nanoseconds).

    It runs records from `position` until it comes to `count`, or they have taken about that time,
    and gives the position of the next one.
    """
    cpu = Cpu(k)
    address, records, first, count, bases, scratch, scratch_stride, nanoseconds = cpu.arguments(8)
    state, memo = cpu.pointer(address), k.local(INDEX, 2)
    memo[1] = -1
    owns_pool, position, spent = k.variable(0), k.variable(first), k.variable(0)
    with k.loop():
        k.leave((position.value >= count) | (spent.value > nanoseconds))
        record = cpu.pointer(records) + position.value * RECORD_WORDS
        team = minimum(record[THREADS], state[WORKERS] + 1)
        with k.when((team > 1) & owns_pool.value.equals(0)):
            owns_pool.value = cpu.swap_if(state + BUSY, 0, 1).cast(INDEX)
        for together in k.either((team > 1) & owns_pool.value.equals(1)):
            if together:
                state[_RECORD], state[_BASES], state[_TEAM] = cpu.address(record), bases, team
                state[_SCRATCH], state[_SCRATCH_STRIDE] = scratch, scratch_stride
                state[_SERIAL] = state[_SERIAL] + 1
                _lead(k, state, team, record[STOP] - record[FIRST], memo)
            else:
                memo[0] = -1
                words = (record[WORDS], bases, record[FIRST], record[STOP], scratch)
                position.value += cpu.call(record[FUNCTION], *words, cpu.address(memo))
        position.value += 1
        spent.value += record[NANOSECONDS]
    with k.when(owns_pool.value.equals(1)):
        cpu.release(state + BUSY, 0)
    cpu.finish(position.value)


@kernel
def run_from_python(k: Builder, head_bytes: int) -> None:
    """A built-in function of (call, bases, *memories). Its context is None, int, `launch`, state,
    and the Python function to call between parts of a long run.

    `call` is the bytes of five words: the records, their count, how far the scratch lies from
    `bases`, its stride, and whether to release the GIL. The others are addresses or NumPy arrays.
    A memory that is None has its address in `bases` already.
    """
    cpu = Cpu(k)
    context, address, count = cpu.arguments(3)
    arguments = cpu.pointer(address)
    known, call = (cpu.pointer(cpu.call("PyBytes_AsString", x)) for x in (context, arguments[0]))
    none, integer, function, state, checkpoint = (known[i] for i in range(5))

    def address_of(given: Expr) -> Expr:
        fields, found = cpu.pointer(given + head_bytes), k.variable(0)
        for is_address in k.either(fields[-1].equals(integer)):  # the head ends in the type
            found.value = cpu.call("PyLong_AsVoidPtr", given) if is_address else fields[0]
        return found.value

    bases, position, thread = address_of(arguments[1]), k.variable(0), k.variable(0)
    for number in k.range(2, count):
        with k.when(arguments[number].differs(none)):
            cpu.pointer(bases)[number - 1] = address_of(arguments[number])
    with k.loop():
        with k.when(call[4].differs(0)):
            thread.value = cpu.call("PyEval_SaveThread")
        work = (call[0], position.value, call[1], bases, bases + call[2], call[3])
        position.value = cpu.call(function, state, *work, NANOSECONDS_PER_CALL)
        with k.when(call[4].differs(0)):
            cpu.call("PyEval_RestoreThread", thread.value)
        k.leave(position.value >= call[1])
        with k.when(cpu.call("PyErr_CheckSignals", result=I32) < 0):
            cpu.finish(0)
        with k.when((answer := cpu.call("PyObject_CallNoArgs", checkpoint)).equals(0)):
            cpu.finish(0)
        cpu.call("Py_DecRef", answer)
    cpu.call("Py_IncRef", none)
    cpu.finish(none)


@kernel
def work(k: Builder) -> None:
    """work(seat) is the whole life of a worker: it spins for tasks, then sleeps until woken."""
    cpu = Cpu(k)
    seat, memo = cpu.pointer(cpu.arguments(1)[0]), k.local(INDEX, 2)
    memo[1] = -1
    with k.loop():
        idle = k.variable(0)
        with k.loop():
            for has_tasks in k.either(_remaining(cpu.acquire(seat + _RUN)) > 0):
                if has_tasks:
                    _drain(k, cpu.pointer(seat[STATE]), seat[NUMBER], memo)
                    idle.value = 0
                else:
                    cpu.pause()
                    idle.value += 1
            k.leave(idle.value > _SPINS)
        # A wake-up missed here costs only time: the other threads take this one's tasks.
        cpu.release(seat + _ASLEEP, 1)
        cpu.call("PyThread_acquire_lock", seat[LOCK], 1)


def _lead(k: Builder, state: Pointer, team: Expr, tasks: Expr, memo: Pointer) -> None:
    cpu = Cpu(k)
    cpu.release(state + _DONE, 0)
    for number in k.range(team):
        first, stop = tasks * number // team, tasks * (number + 1) // team
        run = first | (stop << _FIELD_BITS) | (team << 2 * _FIELD_BITS)
        cpu.release(_seat(state, number) + _RUN, run)
    for number in k.range(1, team):
        seat = _seat(state, number)
        with k.when(cpu.acquire(seat + _ASLEEP).equals(1)):
            cpu.release(seat + _ASLEEP, 0)
            cpu.call("PyThread_release_lock", seat[LOCK])
    _drain(k, state, k.constant(0, INDEX), memo)
    waited = k.variable(0)
    with k.loop():
        k.leave(cpu.acquire(state + _DONE).equals(tasks))
        cpu.pause()
        waited.value += 1
        # The worker that holds the last task may be waiting for this very core.
        with k.when(waited.value > _SPINS):
            cpu.call("PyThread_acquire_lock_timed", state[NAP_LOCK], _NAP_MICROSECONDS, 0)


def _drain(k: Builder, state: Pointer, number: Expr, memo: Pointer) -> None:
    """Runs tasks until none is left to claim. `memo` is the kernels' word, then its step."""
    cpu = Cpu(k)
    team, done = cpu.acquire(state + _TEAM), k.variable(0)
    for turn in k.range(team):
        cursor = _seat(state, (number + turn) % team) + _RUN
        with k.loop():
            run = cpu.acquire(cursor)
            k.leave((_remaining(run) <= 0) | (number >= _field(run, 2)))
            count, is_own = maximum(_remaining(run) // 3, 1), turn.equals(0)
            rest = select(is_own, run + count, run - (count << _FIELD_BITS))
            with k.when(cpu.swap_if(cursor, run, rest)):
                # Only now is the step certain: it cannot end before the claimed tasks do.
                record = cpu.pointer(state[_RECORD])
                with k.when(memo[1].differs(state[_SERIAL])):
                    memo[0], memo[1] = -1, state[_SERIAL]
                first = record[FIRST] + select(is_own, _field(run, 0), _field(run, 1) - count)
                scratch = state[_SCRATCH] + number * state[_SCRATCH_STRIDE]
                words = (record[WORDS], state[_BASES], first, first + count, scratch)
                cpu.call(record[FUNCTION], *words, cpu.address(memo))
                done.value += count
    with k.when(done.value > 0):
        cpu.atomic_add(state + _DONE, done.value)


def _seat(state: Pointer, number: Expr) -> Pointer:
    return state + (number * SEAT_WORDS + SEATS)


def _field(run: Expr, position: int) -> Expr:
    return (run >> position * _FIELD_BITS) & MOST_TASKS


def _remaining(run: Expr) -> Expr:
    return _field(run, 1) - _field(run, 0)

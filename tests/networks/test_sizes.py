"""Open sizes against Python's own integers."""

import operator
import random

import pytest

from abut.ir.binding import binder
from abut.ir.sizes import NeedsNumber, Trace, always, greatest, least

EXACT = {greatest: max, least: min}
STEPS = [*3 * [operator.add, operator.sub, operator.mul], operator.floordiv, operator.mod, *EXACT]


def program(seed, numbers, is_open):
    """Arithmetic with branches. Its choices depend on the seed and on those branches alone."""
    pick, values = random.Random(seed), [*numbers, 1, 2, 7, -3]
    for _ in range(12):
        step, (a, b) = pick.choice(STEPS), pick.sample(values, 2)
        if pick.random() < 0.2 and pick.choice([operator.lt, operator.eq, operator.ge])(a, b):
            a, b = b, a + 1
        if step in (operator.floordiv, operator.mod) and b == 0:
            b = 5
        values.append((step if is_open else EXACT.get(step, step))(a, b))
    return values


def test_a_binder_gives_what_the_code_would_or_nothing():
    served = 0
    for seed in range(300):
        pick = random.Random(-seed)
        samples = [tuple(pick.randint(1 - seed % 2 * 9, 30) for _ in range(3)) for _ in range(12)]
        trace = Trace(samples[:2])
        bind = binder(trace, program(seed, trace.numbers, True))
        assert bind(samples[0]) is not None
        for numbers in samples:
            if (found := bind(numbers)) is not None:
                assert found == program(seed, numbers, False), seed
                served += 1
    assert served > 1500


def test_algebra_needs_no_guard():
    trace = Trace([(2, 5, 9), (3, 6, 4)])
    batch, past, length = trace.numbers
    assert batch * (past + length) * 64 // (past + length) is 64 * batch
    assert always((length * 12 + 5) % 4, 1) and not always(past, length) and batch * past >= 1
    assert not trace.guards


@pytest.mark.parametrize("use", [int, range, float, lambda size: [0] * size, lambda size: size / 2])
def test_a_size_cannot_be_taken_for_a_number(use):
    with pytest.raises(NeedsNumber):
        use(Trace([(2,), (3,)]).numbers[0])

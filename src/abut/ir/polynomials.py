"""Polynomials with whole coefficients, in numbered unknowns."""

from __future__ import annotations

from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # the numbers of its factors, in ascending order
Polynomial: TypeAlias = dict[Monomial, int]  # with no coefficient of 0


def plus(first: Polynomial, second: Polynomial, factor: int = 1) -> Polynomial:
    total = dict(first)
    for monomial, coefficient in second.items():
        if found := total.pop(monomial, 0) + factor * coefficient:
            total[monomial] = found
    return total


def times(first: Polynomial, second: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for monomial, coefficient in first.items():
        row = {tuple(sorted(monomial + other)): number for other, number in second.items()}
        product = plus(product, row, coefficient)
    return product


def divided(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """The quotient and the remainder of long division."""
    lead, quotient, remainder = max(divisor, key=_rank), dict[Monomial, int](), {}
    while dividend:
        top = max(dividend, key=_rank)
        rest = _without(top, lead)
        if rest is None or dividend[top] % divisor[lead]:
            remainder[top] = dividend[top]
            dividend = plus(dividend, {top: dividend[top]}, -1)
        else:
            quotient[rest] = dividend[top] // divisor[lead]
            dividend = plus(dividend, times({rest: quotient[rest]}, divisor), -1)
    return quotient, remainder


def _rank(monomial: Monomial) -> tuple[int, Monomial]:
    return len(monomial), monomial[::-1]


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)

"""The inner loops of sparse factorisation. Matrices are compressed, with sorted indices."""

from pointfit.numerics.native import Cell, Number, Vector, as_long_as, native, span


@native
def subtract_outer(
    lower: Vector,
    width: Number,
    count: Number,
    starts: Vector,
    other: Vector,
    ratio: Vector,
    pivot: Vector,
) -> None:
    """Subtract R' diag(pivot) R from a dense lower triangle, where R has `count` sparse rows."""
    for i in span(0, count):
        for a in span(starts[i], starts[i + 1]):
            row, scaled = other[a] * width, ratio[a] * pivot[i]
            for b in span(starts[i], a + 1):
                lower[row + other[b]] -= scaled * ratio[b]


@native
def subtract_product(
    result: Vector,
    lower: Vector,
    width: Number,
    count: Number,
    starts: Vector,
    other: Vector,
    ratio: Vector,
) -> None:
    """Subtract R S on the pattern of R, where S is symmetric and given by its lower triangle."""
    for i in span(0, count):
        for a in span(starts[i], starts[i + 1]):
            row = other[a] * width
            total = Cell(lower[row + other[a]] * ratio[a])
            for b in span(starts[i], a):
                entry = lower[row + other[b]]
                total.set(total.get() + entry * ratio[b])
                result[b] -= entry * ratio[a]
            result[a] -= total.get()


@native
def takahashi(
    below: Vector, diagonal: Vector, size: Number, starts: Vector, index: Vector, factor: Vector
) -> None:
    """Takahashi's recurrence for the inverse Z of L D L', on the pattern of L.

    From the last column back, Z[i, j] = (i == j) / D[j] - sum over k > j of Z[i, k] L[k, j].
    `below` starts as zeros and `diagonal` as 1 / D.
    """
    for back in span(1, size + 1):
        j = size - back
        for a in span(starts[j], starts[j + 1]):
            at, total = Cell(starts[index[a]]), Cell(diagonal[index[a]] * factor[a])
            for b in span(a + 1, starts[j + 1]):
                _seek(at, index, index[b])
                entry = below[at.get()]
                total.set(total.get() + entry * factor[b])
                below[b] -= entry * factor[a]
                at.set(at.get() + 1)
            below[a] -= total.get()
        for a in span(starts[j], starts[j + 1]):
            diagonal[j] -= below[a] * factor[a]


def _seek(at: Cell, index: Vector, wanted: Number) -> None:
    for _ in as_long_as(lambda: index[at.get()] < wanted):
        at.set(at.get() + 1)

"""Fill rows with whole pieces, working from how many there are of each length.

>>> fill_rows(np.array([4, 3, 3, 2, 6, 2]), size=10)
[([6, 4], 1), ([3, 3, 2, 2], 1)]

A row starts with the longest piece left and is closed exactly, by one piece or two, whenever the
remaining lengths allow. Each such pattern is used as often as it can be, so the work grows with the
number of different lengths and not with the number of pieces.
"""

import numpy as np

from lightning_sampling.plan.integers import Ints


def fill_rows(lengths: Ints, size: int) -> list[tuple[list[int], int]]:
    """Patterns of lengths that fit a row, and how many rows have each."""
    counts = np.bincount(lengths, minlength=size + 1)
    patterns = []
    while len(left := np.flatnonzero(counts)):
        totals = np.cumsum(counts[left])
        typical = int(left[np.searchsorted(totals, totals[-1] / 2)])
        pattern = _one_row(counts, int(left[-1]), size, typical)
        used, times = np.unique(pattern, return_counts=True)
        extra = int((counts[used] // times).min())
        counts[used] -= extra * times
        patterns.append((pattern, extra + 1))
    return patterns


def _one_row(counts: Ints, longest: int, size: int, typical: int) -> list[int]:
    """Takes the row's pieces out of `counts`."""
    row: list[int] = []
    chosen, gap = [longest], size
    while chosen:
        for length in chosen:
            counts[length] -= 1
        row += chosen
        gap -= sum(chosen)
        chosen = _next_pieces(counts[: min(gap, longest) + 1], gap, typical)
    return row


def _next_pieces(counts: Ints, gap: int, typical: int) -> list[int]:
    if gap < len(counts) and counts[gap]:
        return [gap]
    shortest = gap - len(counts) + 1
    if 0 < gap and shortest < len(counts):
        # Line i: how often the lengths `shortest + i` and `gap - shortest - i` can go together.
        supply = np.minimum(counts[shortest:], counts[shortest:][::-1])
        if gap % 2 == 0:
            supply[gap // 2 - shortest] //= 2
        if supply[best := int(supply.argmax())]:
            return [shortest + best, gap - shortest - best]
    fitting = np.flatnonzero(counts)
    # Leave a gap that two ordinary pieces can close, not one that only a rare short piece would.
    roomy = fitting[fitting <= gap - 2 * typical]
    if len(roomy):
        length = int(roomy[-1])
        return [length] * int(min(counts[length], (gap - 2 * typical) // length))
    return [int(fitting[0] if 3 * fitting[0] <= gap else fitting[-1])] if len(fitting) else []

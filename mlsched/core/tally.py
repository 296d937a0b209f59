"""Each user's job numbers, by which a repeated submission is told from a late one."""

from msgspec import Struct

_GAPS_KEPT = 100


class Tally(Struct):
    highest: int = 0
    #: Ranges below `highest`, ends included, that have not been seen.
    gaps: list[tuple[int, int]] = []
    unfinished: int = 0

    def take(self, number: int) -> bool:
        """Note a number. False if it was seen before."""
        if number > self.highest:
            around, self.highest = (self.highest + 1, number), number
        elif gap := next((g for g in self.gaps if g[0] <= number <= g[1]), None):
            self.gaps.remove(around := gap)
        else:
            return False
        rest = ((around[0], number - 1), (number + 1, around[1]))
        self.gaps = [*self.gaps, *(gap for gap in rest if gap[0] <= gap[1])][-_GAPS_KEPT:]
        return True

"""A rendezvous port for each attempt, so that two jobs on one host never meet."""

from collections.abc import Container

#: Below the ports that Linux hands out to outgoing connections, and below torch's 29400 and 29500.
FIRST, COUNT = 20_000, 9_000
_TRIES = 100


def choose(taken: Container[int], now: float) -> int:
    """The time scatters the choice, so a retry, or another cluster on the host, gets another."""
    start = int(now * 1e6) * 7919
    ports = (FIRST + (start + tried * 97) % COUNT for tried in range(_TRIES))
    return next((port for port in ports if port not in taken), FIRST + start % COUNT)

"""Fill the fullest node first, which keeps others whole for large jobs."""

from mlsched.core.ledger import Ledger


def pack(ledger: Ledger) -> tuple[int, ...]:
    """A node's rank; lowest wins. Idle GPUs count first, so CPU jobs keep off their nodes."""
    booked, node = ledger.totals(), ledger.node.spec
    return (len(node.gpus) - booked.gpus, len(node.cpus) - booked.cpus)

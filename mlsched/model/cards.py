"""What a GPU's name says: which requests it meets, and roughly how fast and large it is."""

import re
from functools import lru_cache
from typing import NamedTuple


class Card(NamedTuple):
    #: Its speed in training, in T4s. It is a rough guess, which a job's own reports replace.
    power: float
    #: Its usual memory, for cards that NVML has not measured.
    gib: int


#: The first that matches a name counts.
_KNOWN = {
    "K80": Card(0.3, 12),
    "M40": Card(0.4, 24),
    "P40": Card(0.7, 24),
    "P100": Card(0.9, 16),
    "T4": Card(1, 16),
    "V100": Card(2.2, 16),
    "V100S": Card(2.4, 32),
    "L4": Card(1.5, 24),
    "A10": Card(2, 24),
    "A10G": Card(2, 24),
    "A30": Card(2.4, 24),
    "A40": Card(2.6, 48),
    "L40": Card(3.6, 48),
    "L40S": Card(4, 48),
    "A100": Card(4.5, 40),
    "A800": Card(4.5, 80),
    "H100": Card(9, 80),
    "H800": Card(9, 80),
    "H200": Card(11, 141),
    "GH200": Card(11, 96),
    "B200": Card(20, 180),
    "Titan V": Card(2, 12),
    "Titan RTX": Card(2, 24),
    "1080 Ti": Card(0.8, 11),
    "1080": Card(0.6, 8),
    "2080 Ti": Card(1.7, 11),
    "2080": Card(1.3, 8),
    "3060": Card(1, 12),
    "3070": Card(1.4, 8),
    "3080": Card(2, 10),
    "3090": Card(2.5, 24),
    "4070": Card(2, 12),
    "4080": Card(3, 16),
    "4090": Card(4, 24),
    "5090": Card(5.5, 32),
    "A4000": Card(1.5, 16),
    "A5000": Card(2.2, 24),
    "A6000": Card(2.8, 48),
    "PRO 6000": Card(7, 96),
    "6000 Ada": Card(4.2, 48),
    "RTX 6000": Card(1.9, 24),
    "RTX 8000": Card(1.9, 48),
}
#: The power of another card with 16 GiB, by the first number of its compute capability.
_GENERATIONS = {3: 0.3, 5: 0.4, 6: 0.7, 7: 1.3, 8: 2.0, 9: 4.0}
_LATEST = 5.0
_SLICES_IN_A_CARD = 7


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


@lru_cache(4096)
def matches(wanted: str, name: str) -> bool:
    """Whether `wanted` is made of whole words of the name, so that A10 is not an A100.

    Letter case and separators do not count, and words may be left out: `a100_80gb` and `rtx2080ti`
    match `NVIDIA A100-SXM4-80GB` and `NVIDIA GeForce RTX 2080 Ti`.
    """
    rests = {whole := "".join(_words(wanted))}
    for word in _words(name):
        rests |= {rest.removeprefix(word) for rest in rests}
    return bool(whole) and "" in rests


@lru_cache(1024)
def look_up(name: str, mem_mib: int = 0, capability: str = "") -> Card:
    """The card of that name, or else a guess from its generation and its memory."""
    card = next((card for model, card in _KNOWN.items() if matches(model, name)), None)
    if card and (part := re.search(r"MIG (?:\dc\.)?(\d)g\.(\d+)gb", name, re.IGNORECASE)):
        return Card(card.power * int(part[1]) / _SLICES_IN_A_CARD, int(part[2]))
    if card:
        stated = re.search(r"\b(\d{1,3}) ?GB\b", name, re.IGNORECASE)
        return card._replace(gib=int(stated[1])) if stated else card
    major = capability.partition(".")[0]
    generation = _GENERATIONS.get(int(major), _LATEST) if major.isdecimal() else 1.0
    return Card(round(generation * (mem_mib / 16384 or 1) ** 0.5, 1) or 0.1, 0)

"""The cards that the fake NVML shows."""

import json
from pathlib import Path

FAKES = Path(__file__).parent / "fakes"


class Cards:
    def __init__(self, folder, *cards):
        self.path = folder / "cards.json"
        self.cards = list(cards)
        self.env = {"FAKE_NVML": str(self.path), "PYTHONPATH": str(FAKES)}
        self.save()

    def save(self):
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps(self.cards))
        draft.replace(self.path)

    def run_on(self, position, *processes):
        self.cards[position]["processes"] = list(processes)
        self.save()


def card(uuid, bus, mib=16_384, **fields):
    return {"uuid": uuid, "bus": bus, "mib": mib, **fields}

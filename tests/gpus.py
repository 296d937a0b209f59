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

    def add_driver(self):
        """Give them a CUDA driver that has the checkpoint API."""
        self.cards[0]["cuda"] = 12080
        self.env["PYTHONPATH"] += f":{FAKES / 'driver'}"
        self.save()
        return self

    def fail(self, **errors):
        self._write("faults.json", errors)

    def state_of(self, pid):
        return json.loads((self.path.parent / f"context-{pid}.json").read_text())["state"]

    def save(self):
        self._write(self.path.name, self.cards)

    def _write(self, name, content):
        """Running jobs read these files, and must never find one half written."""
        draft = self.path.with_suffix(".new")
        draft.write_text(json.dumps(content))
        draft.replace(self.path.with_name(name))

    def run_on(self, position, *processes):
        self.cards[position]["processes"] = list(processes)
        self.save()


def card(uuid, bus, mib=16_384, **fields):
    return {"uuid": uuid, "bus": bus, "mib": mib, **fields}

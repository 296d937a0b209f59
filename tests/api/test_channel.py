"""A channel's messages arrive once and in order, whatever happens to its datagrams."""

import random
import threading
from collections import deque

import pytest

from mlsched.attach import channel


@pytest.mark.parametrize("seed", range(3))
def test_lost_repeated_and_late_datagrams_change_nothing(monkeypatch, seed):
    monkeypatch.setattr(channel, "TICK_SECONDS", -1)
    draw, wires = random.Random(seed), (deque(), deque())
    sender, receiver = (channel.Channel(wire.append) for wire in wires)
    sent, received = [b"%d" % number for number in range(100)], []

    def send():
        for message in sent:
            sender.send(channel.OUTPUT, message)
        sender.flush()

    def receive():
        received.extend(receiver.receive()[1] for _ in sent)

    threads = [threading.Thread(target=work, daemon=True) for work in (send, receive)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        receiver.tick()
        for wire, end in zip(wires, (receiver, sender), strict=True):
            for datagram in [wire.popleft() for _ in range(len(wire))][-50:]:
                if draw.random() < 0.1:
                    wire.append(datagram)
                if draw.random() < 0.8:
                    end.hear(datagram)
    assert received == sent


def test_what_has_arrived_is_read_before_the_end():
    receiver = channel.Channel(lambda _: None)
    channel.Channel(receiver.hear).send(channel.EXIT, b"3")
    receiver.hear(channel.GONE)
    assert receiver.receive() == (channel.EXIT, b"3")
    with pytest.raises(EOFError):
        receiver.receive()

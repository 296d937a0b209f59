"""The connection to Redis, and how the scheduler hears of events."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlsched import Unreachable
from mlsched.model.events import CancelRequested
from mlsched.store import keys, streams
from mlsched.store.connection import connect
from mlsched.store.leader import LeaderStore
from tests.cluster import frozen, gate, reaches


def test_threads_and_a_forked_child_each_get_their_own_replies(cluster):
    connection = connect(cluster.url)

    def echoes(name):
        words = [f"{name}{number}".encode() for number in range(300)]
        return [connection.call("ECHO", word) for word in words] == words

    if (child := os.fork()) == 0:
        try:
            os._exit(not echoes("child"))
        finally:
            os._exit(2)
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(echoes, "abc"))
    assert os.waitpid(child, 0)[1] == 0


def test_a_socket_that_the_server_closed_is_replaced_and_large_values_pass(cluster):
    connection, large = connect(cluster.url), os.urandom(5 << 20)
    cluster.redis.client_kill_filter(_id=connection.call("CLIENT", "ID"))
    assert connection.call("ECHO", large) == large


def test_a_server_that_is_not_redis_is_named_as_such():
    def answer():
        with server.accept()[0] as caller:
            caller.recv(1024)
            caller.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(Unreachable, match="not Redis"):
            connect(f"redis://127.0.0.1:{server.getsockname()[1]}")


def test_an_event_whose_ring_is_lost_is_still_read(cluster, tmp_path):
    job = reaches(cluster.submit(gate(tmp_path / "never")), "running")
    entry, _notified = streams.append(keys.user_events(job.user), CancelRequested(job.id))
    connect(cluster.url).call(*entry)
    assert job.wait(60).state == "cancelled"


def test_only_the_successor_in_a_leaders_seat_skips_the_wait_for_its_lease(make_cluster):
    cluster = make_cluster().up("--nodes=0")
    with frozen(*cluster.pids("scheduler")):
        cluster.redis.delete(keys.LEASE)
        assert LeaderStore(connect(cluster.url), "a").acquire()
        cluster.redis.persist(keys.LEASE)
        rivals = [LeaderStore(connect(cluster.url), seat) for seat in (None, "b", "a")]
        assert [rival.acquire() for rival in rivals] == [False, False, True]

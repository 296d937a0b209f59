import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Message

from mlsched import Client
from mlsched.store import keys
from mlsched_beat import webhook_hosts
from tests.cluster import free_port, until


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = server.statuses.pop(0) if server.statuses else 200
            server.calls.put((self.path, self.headers["Authorization"], body))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.statuses = queue.Queue(), []
        server.place = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_webhook_is_tried_again_through_a_restart_and_stays_secret(make_cluster, receiver):
    cluster = make_cluster().up("--set=webhook.hosts=127.0.0.*")
    receiver.statuses += [503]
    job = cluster.submit(["false"], name="<b>", webhook=f"http://a:b@{receiver.place}/s3cret")
    first = receiver.calls.get(timeout=60)
    cluster.kill("scheduler")
    assert receiver.calls.get(timeout=60) == first
    path, login, body = first
    assert (path, login, body["id"], body["exit_code"]) == ("/s3cret", "Basic YTpi", job.id, 1)
    assert body["text"] == f"{job.id} (&lt;b&gt;) failed: exited with status 1"
    assert body["content"] == rf"{job.id} (\<b\>) failed: exited with status 1"
    cluster.submit(["true"], webhook=f"http://localhost:{receiver.server_port}/").wait(60)
    until(lambda: not cluster.redis.exists(keys.WEBHOOKS))
    assert "not among webhook.hosts" in cluster.daemon_logs()
    assert receiver.calls.empty()
    assert "s3cret" not in cluster.daemon_logs() + str(cluster.redis.hvals(keys.JOBS))


def test_an_array_calls_once_and_no_redirect_is_followed(cluster, receiver):
    receiver.statuses += [307]
    array = cluster.submit(["true"], array="0-2", hold=True, webhook=f"http://{receiver.place}/")
    array.cancel()
    body = receiver.calls.get(timeout=60)[2]
    assert (body["id"], body["state"], body["message"]) == (array.id, "cancelled", "3 cancelled")
    until(lambda: not cluster.redis.exists(keys.WEBHOOKS))
    assert receiver.calls.empty()


@pytest.mark.parametrize("host", ["169.254.1.1", "fe80::1", "::ffff:127.0.0.1", "0.0.0.0", "127.1"])
def test_inside_addresses_are_refused_before_anything_is_sent(host):
    with pytest.raises(Exception, match="link-local or this machine's"):
        webhook_hosts.vetted_addresses(host, ["*"], is_admins=False)
    assert webhook_hosts.vetted_addresses(host, ["*", host], is_admins=False)


def test_only_an_admins_job_may_call_the_schedulers_own_machine(make_cluster, receiver):
    cluster = make_cluster().up("--nodes=0")
    for role in ("user", "admin"):
        with Client(cluster.json("user", "add", role, f"--role={role}")["url"]) as client:
            url = f"http://localhost:{receiver.server_port}/{role}"
            client.submit(["true"], hold=True, webhook=url).cancel()
    assert receiver.calls.get(timeout=60)[0] == "/admin"
    until(lambda: not cluster.redis.exists(keys.WEBHOOKS))
    assert receiver.calls.empty()


def test_a_chat_service_is_reached_through_apprise_within_the_same_limits(make_cluster, receiver):
    cluster = make_cluster().up("--nodes=0")
    for role in ("user", "admin"):
        with Client(cluster.json("user", "add", role, f"--role={role}")["url"]) as client:
            url = f"mmost://{receiver.place}/{role}token"
            client.submit(["true"], name="@all", hold=True, webhook=url).cancel()
    path, _, body = receiver.calls.get(timeout=60)
    assert (path, body["text"]) == ("/hooks/admintoken", "admin-1 (@\u200ball) cancelled")
    until(lambda: not cluster.redis.exists(keys.WEBHOOKS))
    assert receiver.calls.empty()
    assert "this machine's" in cluster.daemon_logs()


@pytest.mark.parametrize("url", ["syslog://x", "dbus://", "workflows://a/b/c?template=/etc/passwd"])
def test_a_url_that_would_reach_the_schedulers_files_is_refused(cluster, url):
    assert "--webhook" in cluster.run("submit", "--webhook", url, "--", "true", status=2).stderr


def test_mail_tells_of_an_end_and_of_an_idle_job_and_its_server_stays_secret(make_cluster, cluster):
    assert "mail.url" in cluster.run("submit", "--webhook=a@b.org", "--", "true", status=2).stderr
    mails = queue.Queue()

    class Mailbox(Message):
        handle_message = staticmethod(mails.put)

    (server := Controller(Mailbox(), "127.0.0.1", port := free_port())).start()
    url = f"mailto://127.0.0.1:{port}?from=queue@lab.org&name=s3cret"
    own = make_cluster().up(
        "--gpus=1", f"--set=mail.url={url}", "--set=mail.domain=lab.org", "--set=idle_after=1s"
    )
    job = own.submit(["true"], webhook="ann@example.org")
    mail = mails.get(timeout=60)
    assert (mail["X-RcptTo"], mail["Subject"]) == (
        "ann@example.org",
        f"mlsched: {job.id} succeeded",
    )
    job = own.submit(["sleep", "600"], gpus=1)
    mail = mails.get(timeout=60)
    server.stop()
    assert mail["X-RcptTo"] == f"{job.user}@lab.org"
    assert b"has been idle on 1 GPU" in mail.get_payload(decode=True)
    assert b"s3cret" not in own.redis.hget(keys.CLUSTER, "settings")

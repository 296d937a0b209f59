"""The dashboard's server: its guards, and `/metrics`."""

import base64
import http.client
import json
import shutil
import subprocess

import pytest
import redis
from prometheus_client.parser import text_string_to_metric_families

from mlsched.model import urls
from mlsched.store import keys
from tests.cluster import LiveCluster, free_port, needs_root, reaches, until
from tests.gpus import Cards, card

JSON = {"Content-Type": "application/json"}
NAME = 'a"b\\c\nd\x1b}'


def ask(web, path, fields=None, **headers):
    connection = http.client.HTTPConnection(web.removeprefix("http://"), timeout=60)
    body = None if fields is None else json.dumps(fields)
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("POST" if body else "GET", path, body, JSON | named)
    with connection.getresponse() as answer:
        return answer.status, answer.read().decode()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    cluster = LiveCluster(folder / "home", env=Cards(folder, card("GPU-a", 1)).env)
    cluster.up("--cpus=2", "--web", f"--set=web.port={free_port()}")
    cluster.web = cluster.json("info")["web_url"]
    cluster.submit(["true"]).wait(60)
    script = "echo private; echo step 3 loss 0.25; exec sleep 600"
    cluster.job = reaches(cluster.submit(["sh", "-c", script], name=NAME, gpus=1), "running")
    cluster.urls = {
        role: cluster.run("user", "add", f"a-{role}", "--role", role).stdout.strip()
        for role in ("user", "admin", "node")
    }
    cluster.exposed = cluster.serve_web("--login")
    yield cluster
    cluster.close()
    assert "Traceback" not in cluster.daemon_logs()


def log_in(lab, role):
    name, password = urls.credentials(lab.urls[role])
    return ask(lab.exposed, "/api/login", {"name": name, "password": password})


def test_prometheus_accepts_the_metrics(lab):
    text = until(lambda: (text := ask(lab.web, "/metrics")[1]) and "} 0.25" in text and text)
    samples = {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}
    assert samples["mlsched_job_value"].labels["name"] == 'a"b\\c\\nd\\x1b}'
    assert samples["mlsched_node_booked_gpus"].value == samples["mlsched_scheduler_up"].value == 1
    assert samples["mlsched_user_core_seconds_total"].value > 0
    assert {"mlsched_gpu_memory_used_bytes", "mlsched_decision_seconds_count"} <= samples.keys()
    assert "web" in [each["role"] for each in lab.json("info")["processes"]]


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_finds_no_fault(lab):
    text = ask(lab.web, "/metrics")[1]
    checked = subprocess.run(
        ["promtool", "check", "metrics"], input=text, text=True, capture_output=True
    )
    assert (checked.returncode, checked.stderr, "mlsched_jobs{" in text) == (0, "", True)


def test_exposed_metrics_need_a_credential(lab):
    login = base64.b64encode(":".join(urls.credentials(lab.urls["user"])).encode()).decode()
    assert ask(lab.exposed, "/metrics", Authorization=f"Basic {login}")[0] == 200
    for given in ("", "Basic !", "Basic Og==", "Basic ZGVmYXVsdDo=", f"Bearer {login}"):
        assert ask(lab.exposed, "/metrics", Authorization=given)[0] == 401
    assert ask(lab.exposed, "/api/queue", Authorization=f"Basic {login}")[0] == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "same-site"}, 403),
        ({"Content_Type": "text/plain"}, 403),
        ({"Host": "rebound.test"}, 401),
        ({"X_Forwarded_For": "192.0.2.1"}, 401),
        ({"Authorization": "Bearer guess"}, 401),
    ],
)
def test_a_request_that_is_not_plainly_ours_cancels_nothing(lab, headers, status):
    assert ask(lab.web, "/api/cancel", {"id": lab.job.id}, **headers)[0] == status
    assert lab.job.refresh().state == "running"


@needs_root
@pytest.mark.parametrize("path", ["/api/queue", "/metrics"])
def test_another_unix_account_must_log_in_on_loopback_too(lab, path):
    request = rf"GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n"
    script = f'exec 3<>/dev/tcp/127.0.0.1/$0; printf "{request}" >&3; head -1 <&3'
    command = ["bash", "-c", script, lab.web.rpartition(":")[2]]
    assert b" 200 " in subprocess.check_output(command)
    assert b" 401 " in subprocess.check_output(command, user="nobody", cwd="/")


def test_roles_hold(lab):
    assert log_in(lab, "node")[0] == 401
    assert ask(lab.exposed, "/api/login", {"name": "", "password": ""})[0] == 401
    user, admin = (
        {"Authorization": f"Bearer {json.loads(log_in(lab, role)[1])['token']}"}
        for role in ("user", "admin")
    )
    page = f"/api/job?id={lab.job.id}"
    assert json.loads(ask(lab.exposed, page, **user)[1])["log"] is None
    assert "private" in until(lambda: json.loads(ask(lab.exposed, page, **admin)[1])["log"])
    assert ask(lab.exposed, "/api/cancel", {"id": lab.job.id}, **user)[0] == 403
    ask(lab.exposed, "/api/logout", {"": ""}, **admin)
    assert ask(lab.exposed, page, **admin)[0] == 401


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/api/queue?page=x", 400),
        ("/api/job?id=7777", 404),
        ("/api/queue?page=999", 200),
        ("/../server.py", 404),
    ],
)
def test_bad_requests_get_plain_answers(lab, path, status):
    assert ask(lab.web, path)[0] == status


def test_a_sweeps_curves_are_its_owners(make_cluster):
    cluster = make_cluster().up("--cpus=1")
    sweep = cluster.submit(["echo", "step 1 loss 0.{x}"], sweep={"x": [1, 2]}).wait(60)
    name, password = urls.credentials(cluster.json("user", "add", "ann")["url"])
    web, page = cluster.serve_web(), f"/api/sweep?id={sweep.id}"
    token = json.loads(ask(web, "/api/login", {"name": name, "password": password})[1])["token"]
    assert json.loads(ask(web, page, Authorization=f"Bearer {token}")[1])["series"] is None
    assert [len(each["points"]) for each in json.loads(ask(web, page)[1])["series"]] == [1, 1]
    plain = redis.Redis.from_url(urls.with_credentials(cluster.url, name, password))
    assert b'"points"' not in plain.hget(keys.JOBS, f"{sweep.id}.0")
    with pytest.raises(redis.exceptions.NoPermissionError):
        plain.hmget(keys.curves(sweep.user), [f"{sweep.id}.0"])

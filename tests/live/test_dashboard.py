"""The dashboard in real Chromium."""

import pytest

from tests.browser import chromium, expect, fits, request
from tests.cluster import LiveCluster, free_port, python, reaches, until

HOSTILE = "<img src=x onerror=alert(1)></td><script>alert(2)</script>\x1b[31m\u202e" + "W" * 90
SHOWN = "<img src=x onerror=alert(1)></td><script>alert(2)</script>\\x1b[31m\\u202e"
TRAINING = """
import os, sys, time, mlsched
for step in range(1, 41):
    mlsched.report(step=step, loss=1 / step, val_loss=0.1 + 1 / step)
print("\\x1b]0;title\\x07\\x1b[31m<b>red</b>\\x1b[0m <img src=x onerror=alert(3)>" + "w" * 500)
sys.stdout.buffer.write(b"10%\\r100%\\n\\xff\\n")
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
print("a later line")
time.sleep(600)
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def lab(tmp_path_factory, browser):
    cluster = LiveCluster(tmp_path_factory.mktemp("web") / "home")
    cluster.up("--cpus=3", "--gpus=1", "--web", f"--set=web.port={free_port()}")
    cluster.web, cluster.gate = cluster.json("info")["web_url"], cluster.home.parent / "gate"
    cluster.job = cluster.submit(
        [*python(TRAINING), cluster.gate], name=HOSTILE, gpus=1, cpus=1, steps=100
    )
    trial = python("import sys; print('loss:', len(sys.argv[1]) / 2)")
    cluster.sweep = cluster.submit([*trial, "{x}"], sweep={"x": [HOSTILE, "b"]}, name=HOSTILE)
    cluster.sweep.wait(60)
    until(lambda: cluster.job.why()["forecast"])
    yield cluster
    cluster.close()
    assert "Traceback" not in cluster.daemon_logs()


def test_a_jobs_page_shows_its_text_as_text_and_follows_its_log(lab, browser):
    with request(browser, lab.web) as page:
        expect(page.locator("tr", has_text=lab.job.id).first).to_contain_text(SHOWN)
        page.get_by_role("link", name=lab.job.id, exact=True).click()
        expect(page.locator(".log")).to_contain_text("<b>red</b> <img src=x onerror=alert(3)>www")
        assert page.locator(".log").text_content().endswith("w\n100%\n\ufffd\n")
        expect(page.locator(".u-legend")).to_contain_text("lossval_lossforecast")
        expect(page.locator(".terms")).to_contain_text("urgency 5 x gain")
        lab.gate.touch()
        expect(page.locator(".log")).to_contain_text("a later line")
        assert page.locator("main img, main script, main b").count() == 0
        page.goto(f"{lab.web}/#/job?id=<b>")
        expect(page.locator("main")).to_contain_text("no job '<b>'")


@pytest.mark.parametrize(
    ("width", "scheme", "background"),
    [(340, "dark", "rgb(18, 21, 26)"), (1280, "light", "rgb(245, 246, 248)")],
)
def test_every_page_fits_the_screen(lab, browser, width, scheme, background):
    texts = {
        "queue": SHOWN,
        "nodes": lab.job.id,
        "timeline": "1 week",
        "sweeps": "2 complete",
        f"job?id={lab.sweep.id}": f"1.{lab.sweep.id}.1completeb",
        f"job?id={lab.job.id}": SHOWN,
        f"compare?ids={lab.job.id},{lab.sweep.id}": SHOWN,
        "services": "No services",
        "usage": "Lead",
    }
    with request(
        browser, lab.web, viewport={"width": width, "height": 700}, color_scheme=scheme
    ) as page:
        for place, text in texts.items():
            page.goto(f"{lab.web}/#/{place}")
            expect(page.locator("main")).to_contain_text(text)
            assert fits(page), place
            assert page.locator("main img, main script").count() == 0
        page.goto(f"{lab.web}/#/timeline")
        assert SHOWN in page.locator(f".bar[title^='{lab.job.id} ']").get_attribute("title")
        expect(page.locator("body")).to_have_css("background-color", background)


def test_ten_thousand_jobs_can_be_paged_searched_and_cancelled(lab, browser):
    array = lab.submit(["sleep", "600"], array="0-9999", hold=True, name="many")
    with request(browser, lab.web) as page:
        page.get_by_role("link", name="queued 10,000").click()
        expect(page.locator(".pager")).to_contain_text("1 of 200")
        assert page.locator("tbody tr").count() == 50
        page.get_by_role("link", name="Last").click()
        expect(page.locator("tbody tr").last).to_contain_text(f"{array.id}.9999")
        page.goto(f"{lab.web}/#/queue")
        expect(page.locator(".pager")).to_contain_text("1 of 201")
        page.get_by_label("Find").press_sequentially(".7777 MANY", delay=20)
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.get_by_label("Find")).to_be_focused()
        page.get_by_label(f"Cancel {array.id}.7777").click()
        expect(page.locator("tbody .badge")).to_have_text("cancelled")
        page.goto(f"{lab.web}/#/sweep?id={array.id}")
        expect(page.locator("main")).to_contain_text("9,999 queued")
        page.get_by_label(f"Cancel {array.id}", exact=True).click()
        expect(page.locator("main")).to_contain_text("10,000 cancelled")


def test_another_site_can_neither_cancel_nor_read(lab, browser):
    page = browser.new_page()
    page.goto(lab.web.replace("127.0.0.1", "rebound.test"))
    expect(page.locator("#login")).to_be_visible()
    page.route("http://other.test/", lambda route: route.fulfill(body="elsewhere"))
    page.goto("http://other.test/")
    outcomes = page.evaluate(
        """([web, id]) => Promise.allSettled([
            fetch(`${web}/api/cancel`, {method: "POST", body: JSON.stringify({id}),
                                        mode: "no-cors"}),
            fetch(`${web}/api/cancel`, {method: "POST", body: JSON.stringify({id}),
                                        headers: {"Content-Type": "application/json"}}),
            fetch(`${web}/api/job?id=${id}`),
        ]).then((all) => all.map((each) => each.status))""",
        [lab.web, lab.job.id],
    )
    page.close()
    assert outcomes == ["rejected"] * 3
    assert lab.job.refresh().state == "running"


def test_a_login_gives_the_rights_of_its_credential(make_cluster, browser):
    cluster = make_cluster().up()
    job = reaches(cluster.submit(["sh", "-c", "echo private; exec sleep 600"]), "running")
    url = cluster.run("user", "add", "ann").stdout.strip()
    web = cluster.serve_web("--login")
    with request(browser, web) as page:
        page.get_by_label("Name").fill("ann")
        page.get_by_label("Password").fill("guess")
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_contain_text("wrong")
        page.get_by_label("Password").fill(url)
        page.keyboard.press("Enter")
        page.get_by_role("link", name=job.id).click()
        expect(page.locator("main")).to_contain_text("Only its owner and admins see its log")
        assert page.locator("[data-cancel]").count() == 0
        cluster.run("user", "remove", "ann")
        expect(page.locator("#login")).to_be_visible()
        expect(page.locator("main")).to_be_empty()

"""The dashboard shows true numbers, and says when it cannot. In real Chromium."""

import os
import re
import signal

import pytest

from tests.browser import chromium, expect, request
from tests.cluster import LiveCluster, free_port, frozen, gate, python, reaches, until
from tests.live.test_web import ask

SLEEP = ["sleep", "600"]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def _lab(tmp_path_factory, browser):
    cluster = LiveCluster(tmp_path_factory.mktemp("truth") / "home")
    cluster.up(
        "--cpus=3", "--gpus=1", "--web", f"--set=web.port={free_port()}", "--set=idle_after=1s"
    )
    cluster.web = cluster.json("info")["web_url"]
    yield cluster
    cluster.close()
    assert "Traceback" not in cluster.daemon_logs()


@pytest.fixture
def lab(_lab):
    yield _lab
    _lab.cancel_all()


@pytest.fixture
def page(lab, browser):
    with request(browser, lab.web, viewport={"width": 1280, "height": 500}) as page:
        page.open = lambda place: page.goto(f"{lab.web}/#/{place}")
        yield page


def reported(lab, code, *words, **options):
    return lab.submit(
        [*python(f"import sys; from mlsched import report\n{code}"), *words], **options
    )


def chart(page):
    return page.locator("curve-chart")


def lines(page):
    return chart(page).evaluate("(it) => it.content.lines.map(({name, points}) => [name, points])")


def point_at(page, share):
    box = page.locator(".u-over").bounding_box()
    return box["x"] + share * box["width"], box["y"] + 20


def test_nan_is_shown(lab, page):
    job = reported(lab, "for s in range(1, 12): report(s, loss=1 / s if s < 6 else float('nan'))")
    page.open(f"job?id={job.wait(60).id}")
    expect(page.locator("main")).to_contain_text(
        "loss NaN at step 11 (NaN or infinite 6 times, from step 6"
    )
    assert lines(page)[0][1][4:] == [[5, 0.2], *([step, None] for step in range(6, 12))]
    page.mouse.move(*point_at(page, 0.9))
    expect(page.locator(".u-legend")).to_contain_text("NaN at step 10")


def test_a_spike_survives_thinning_and_a_zoom_shows_every_point(lab, page):
    job = reported(
        lab, "for s in range(1, 5001): report(s, loss=50 if s == 1001 else 1 + s % 7 / 99)"
    )
    page.open(f"job?id={job.wait(60).id}")
    expect(chart(page)).to_have_attribute("aria-label", "loss: from 1 to 50, over steps 1 to 5,000")
    assert [1001, 50] in (points := lines(page)[0][1])
    assert len(points) < 1600
    page.mouse.move(*point_at(page, 0.18))
    page.mouse.down()
    page.mouse.move(*point_at(page, 0.22), steps=3)
    page.mouse.up()
    expect(chart(page)).to_have_attribute("aria-label", re.compile(r"steps \d\d\d to 1,\d\d\d"))
    steps = [step for step, _ in lines(page)[0][1]]
    assert steps == list(range(steps[0], steps[-1] + 1))
    page.get_by_role("link", name="log", exact=True).click()
    expect(chart(page)).to_have_attribute("data-values", re.compile(r"^1 2 .*\b50"))


def test_each_value_has_its_own_name_and_step_and_labels_differ(lab, page):
    code = """
for s in range(10, 101, 10):
    report(s, loss=2.302 + s / 1e5, **{'val_loss': 2.3025} if s < 99 else {})
"""
    page.open(f"job?id={(job := reported(lab, code).wait(60)).id}")
    expect(page.locator("main")).to_contain_text("loss 2.303 at step 100val_loss 2.3025 at step 90")
    expect(chart(page)).to_have_attribute(
        "data-values", re.compile(r"^2\.302\d 2\.302\d .*2\.303$")
    )
    page.open("queue")
    expect(page.locator(f"tr[data-key='{job.id}']")).to_contain_text("90val_loss 2.3025")


def test_a_sweep_has_its_true_steps_and_any_runs_can_be_compared(lab, page):
    code = "for s in 2, 5, 10, 50, 90: report(s, loss=int(sys.argv[1]) / s, acc=s)"
    sweep = reported(lab, code, "{x}", sweep="x=1,2").wait(60)
    other = reported(lab, code, "3").wait(60)
    page.open(f"sweep?id={sweep.id}")
    expect(chart(page)).to_be_visible()
    assert [[step for step, _ in points] for _, points in lines(page)] == [[2, 5, 10, 50, 90]] * 2
    page.get_by_label(f"Compare {sweep.id}.1").check()
    page.get_by_role("link", name="Queue").click()
    page.get_by_label(f"Compare {other.id}").check()
    page.get_by_role("link", name="Compare the 2 ticked").click()
    expect(page.locator(".u-legend")).to_contain_text(f"{sweep.id}.1{other.id}")
    page.get_by_role("link", name="acc", exact=True).click()
    expect(chart(page)).to_have_attribute("aria-label", re.compile("from 2 to 90"))


def test_a_sweep_counts_its_outcomes_under_its_name(lab, page):
    code = """
import time, mlsched
kind = sys.argv[1]
for s in range(1, 82):
    report(s, loss=float('nan') if kind == 'n' and s > 2 else 1 / s + 50 * (kind != 'a'))
    time.sleep(0.03 * (kind != 'a'))
    if mlsched.should_stop(): break
"""
    options = {
        "name": "widths",
        "stop": "halving",
        "steps": 81,
        "array": "%1",
        "stop_unsaved": True,
    }
    sweep = reported(lab, code, "{x}", sweep="x=a,b,n", **options).wait(120)
    reasons = {job.parameters["x"]: job.reason for job in sweep.jobs()}
    assert reasons == {"a": None, "b": "halved", "n": "diverged"}
    page.open("sweeps")
    row = page.locator(f"tr[data-key='{sweep.id}']")
    expect(row).to_contain_text("widthsfinishedx1 complete, 1 halved, 1 diverged")


def test_a_crash_is_quoted_and_a_reason_is_in_words(lab, page):
    page.open(f"job?id={lab.submit(python('{}[chr(60)]')).wait(60).id}")
    expect(page.locator(".cause")).to_have_text("exited with status 1KeyError: '<'")
    job = lab.submit(SLEEP, time=0.1).wait(60)
    page.open("queue")
    expect(page.locator(f"tr[data-key='{job.id}']")).to_contain_text("ran past its time limit")


def test_nodes_name_who_holds_each_core_and_who_is_idle(lab, page):
    job = reaches(lab.submit(SLEEP, cpus=1, gpus=1, name="notebook"), "running")
    page.open("nodes")
    held = f"{job.id} notebook: core {job.tasks[0]['cpus'][0]}; GPU 0 idle for"
    expect(page.locator("main")).to_contain_text(held)


def test_typing_on_page_two_keeps_the_focus(lab, page):
    lab.submit(SLEEP, array="0-59", hold=True, name="paged")
    page.open("queue?page=2")
    expect(page.locator(".pager")).to_contain_text("2 of")
    for letter in "paged":
        page.get_by_label("Find").press(letter) if letter == "p" else page.keyboard.press(letter)
        expect(page.locator(".pager")).to_contain_text("1 of")
    expect(page.get_by_label("Find")).to_have_value("paged")


def test_focus_stays_with_its_job(lab, page, tmp_path):
    first, second, third = (reaches(lab.submit(gate(tmp_path / n)), "running") for n in "abc")
    page.open("queue?state=running")
    page.get_by_label(f"Cancel {second.id}").focus()
    (tmp_path / "a").touch()
    expect(page.get_by_label(f"Cancel {first.id}")).to_have_count(0)
    expect(page.get_by_label(f"Cancel {second.id}")).to_be_focused()
    (tmp_path / "b").touch()
    expect(page.get_by_label(f"Cancel {second.id}")).to_have_count(0)
    expect(page.get_by_label(f"Cancel {third.id}")).not_to_be_focused()


def test_a_long_log_stays_put_and_an_outage_is_in_view(lab, page):
    code = "import time\nfor n in range(10**6): print(n, 'x' * 99); time.sleep(n > 999 and 0.01)"
    page.open(f"job?id={lab.submit(python(code)).id}")
    expect(log := page.locator(".log")).to_contain_text("1001 x")
    log.evaluate("(it) => { it.scrollIntoView(); it.scrollTop = 500 }")
    expect(page.locator(".paused")).to_be_visible()
    before, ran = log.text_content(), page.locator("dt:text('Ran') + dd")
    expect(ran).not_to_have_text(ran.text_content())
    assert (log.text_content(), log.evaluate("(it) => it.scrollTop")) == (before, 500)
    log.evaluate("(it) => it.scrollTop = 1e9")
    expect(log).not_to_have_text(before)
    page.context.set_offline(True)
    expect(page.locator("#problem")).to_be_in_viewport()
    assert page.evaluate("scrollY") > 100


def test_a_frozen_server_is_noticed_and_navigation_goes_on(lab, page):
    page.open("usage")
    expect(page.locator("main")).to_contain_text("Lead is")
    page.open("nodes")
    expect(page.locator("main")).to_contain_text("Cores")
    with frozen(*lab.pids("web")):
        expect(page.locator("#problem")).to_contain_text("Not up to date")
        page.get_by_role("link", name="Usage").click()
        expect(page.locator("main")).to_contain_text("Lead is")
        page.get_by_role("link", name="Timeline").click()
        expect(page.locator("main")).to_contain_text("could not be loaded")
    expect(page.locator("#problem")).to_be_hidden()


def test_users_own_jobs_cancelling_without_a_scheduler_and_logging_out_offline(
    make_cluster, browser
):
    cluster = make_cluster().up("--nodes=0")
    urls = {name: cluster.json("user", "add", name)["url"] for name in ("al", "val")}
    for url in urls.values():
        cluster.run("submit", "--hold", "--", "true", env={"MLSCHED_URL": url})
    with request(browser, web := cluster.serve_web("--login")) as page:
        page.get_by_label("Password").fill(cluster.url)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="Usage").click()
        expect(page.get_by_role("link", name="val", exact=True)).to_be_visible()
        page.get_by_role("link", name="al", exact=True).click()
        expect(page.locator("tbody a.id")).to_have_text(["al-1"])
        os.kill(scheduler := cluster.pids("scheduler")[0], signal.SIGSTOP)
        page.get_by_label("Cancel al-1").click()
        expect(page.locator("tbody tr")).to_contain_text("Cancelling")
        os.kill(scheduler, signal.SIGCONT)
        expect(page.locator("tbody .badge")).to_have_text("cancelled")

        login = {"Authorization": f"Bearer {page.evaluate('localStorage[`mlsched-token`]')}"}
        assert ask(web, "/api/queue", **login)[0] == 200
        page.context.set_offline(True)
        page.get_by_role("button", name="Log out").click()
        expect(page.locator("main")).to_be_empty()
        assert login["Authorization"][7:] not in page.evaluate("JSON.stringify(localStorage)")
        page.context.set_offline(False)
        until(lambda: page.wait_for_timeout(50) or ask(web, "/api/queue", **login)[0] == 401)

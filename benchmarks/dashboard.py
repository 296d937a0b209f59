"""How fast the dashboard's pages appear in Chromium, with 10,000 jobs in the queue."""

import json
import shutil
import time
from statistics import median

from harness import cli, cluster, daemons
from playwright.sync_api import sync_playwright

from mlsched import Client

ROUNDS = 10


def main() -> None:
    with cluster("--web"), Client() as client, sync_playwright() as playwright:
        began = time.monotonic()
        array = client.submit(["sleep", "3600"], array="0-9999")
        while array.refresh().state != "running":
            time.sleep(0.1)
        print(f"from submit until the array runs: {time.monotonic() - began:.1f} s")
        url = json.loads(cli("info", "--json"))["web_url"]
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        pages = {
            "queue": ".pager",
            "queue?find=.7777": "tbody tr",
            f"sweep?id={array.id}": ".pager",
            f"job?id={array.id}.0": ".terms",
            "nodes": ".core",
            "timeline": ".bar",
        }
        page = browser.new_page(bypass_csp=True)  # for the waiting, which evaluates a script
        for place, selector in pages.items():
            seconds = []
            for _ in range(ROUNDS):
                page.goto("about:blank")
                time.sleep(1.0)  # so that the server's last reading has gone stale
                began = time.monotonic()
                page.goto(f"{url}/#/{place}")
                page.wait_for_function("(it) => document.querySelector(it)", arg=selector)
                seconds.append(time.monotonic() - began)
            print(f"{place}: median {median(seconds):.2f} s, worst {max(seconds):.2f} s")
        print(f"the server holds {daemons()['web'].memory_info().rss >> 20} MiB")
        array.cancel().wait()


if __name__ == "__main__":
    main()

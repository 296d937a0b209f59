import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.machines import images
from tests.machines.guests import NAMES, Guest, Switch


def pytest_configure(config):
    if missing := images.missing():
        pytest.exit(f"the guests need {missing}", returncode=2)


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(4 * 3600))


def pytest_runtest_logreport(report):
    """A run takes long, so a failure is shown at once."""
    if report.failed:
        print(f"\n{report.longreprtext[-3000:]}", flush=True)


def pytest_unconfigure(config):
    if stats := getattr(config.pluginmanager.get_plugin("terminalreporter"), "stats", None):
        passed, failed = (len(stats.get(kind, ())) for kind in ("passed", "failed"))
        print(f"{passed} scenarios passed, {failed + len(stats.get('error', ()))} failed")


@pytest.fixture(scope="session")
def boot(tmp_path_factory):
    """Boots guests of one image on a network of their own, and cuts their power afterwards."""
    products = tmp_path_factory.mktemp("products")

    @contextmanager
    def guests(image, count=1, **hardware):
        folder = Path(tempfile.mkdtemp(prefix="guests-"))  # short, for the sockets in it
        product, switch = images.product_disk(image, products), Switch(folder)
        made = [Guest(image, name, folder, switch, product, **hardware) for name in NAMES[:count]]
        try:
            for guest in [guest.power_on() for guest in made]:
                guest.await_boot().join_network()
            yield made
            for guest in made:
                assert "Traceback" not in (journal := guest.journal()), journal
        finally:
            for guest in made:
                guest.power_off()
            shutil.rmtree(folder, ignore_errors=True)  # ssh removes its sockets meanwhile

    return guests

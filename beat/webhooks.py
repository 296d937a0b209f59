"""Tells of jobs that have ended or are idle, at least once, apart from the event loop."""

import html
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import msgspec
import structlog

from mlsched.api.session import Session
from mlsched.api.views import job_view
from mlsched.errors import MlschedError, UnknownJob
from mlsched.model import wording
from mlsched.model.job import Job
from mlsched.model.settings import Settings
from mlsched.scheduling.lifecycle.idleness import timeout_seconds
from mlsched.spec.notifications import address_in, is_http
from mlsched.store import members, webhooks

from . import webhook_sender

log = structlog.get_logger()

#: The waits before each further try.
RETRY_SECONDS = (2, 10, 60, 300, 1800)
_SENDING_SECONDS = 60
_DISCORD_CHARACTERS = 2000
_AT_ONCE = 8
_FIELDS = (
    *("id", "name", "user", "state", "reason", "message", "exit_code", "submitted_at"),
    *("started_at", "finished_at", "run_seconds", "metric", "step", "value", "best"),
)


class Webhooks:
    def __init__(self, url: str, settings: Settings, wake: threading.Event) -> None:
        self._url, self._settings, self._wake = url, settings, wake
        self._under_way: set[webhooks.WebhookCall] = set()

    @cached_property
    def _session(self) -> Session:
        return Session(self._url)

    def run(self) -> None:
        while True:
            self._wake.clear()
            pause: float | None = 1.0
            with suppress(MlschedError):
                pause = self._start_due()
            self._wake.wait(pause)

    def _start_due(self) -> float | None:
        """Start the calls that are due, and return the seconds until the next."""
        busy = set(self._under_way)  # copied first, or a call that just ended could start again
        for seconds, call in webhooks.upcoming(self._session.connection, _AT_ONCE + 1):
            if seconds > 0:
                return seconds
            if call not in busy and len(self._under_way) < _AT_ONCE:
                self._under_way.add(call)
                threading.Thread(target=self._make, args=(call,), daemon=True).start()
        return None

    def _make(self, call: webhooks.WebhookCall) -> None:
        try:
            webhooks.settle(self._session.connection, call, self._try(call))
        except MlschedError:
            time.sleep(1)
        finally:
            self._under_way.remove(call)
            self._wake.set()

    def _try(self, call: webhooks.WebhookCall) -> float | None:
        """Make the call. Return the wait before a retry, or None if there is to be none."""
        try:
            job = self._session.load(call.job)
        except UnknownJob:
            return None
        view = job_view(job, self._session.overview())
        if call.is_idle and not view["idle_seconds"]:
            return None
        text = _idle_text(job, view, self._settings) if call.is_idle else _end_text(view)
        status, cause = _send(self._order(call, view, text))
        if not status:
            return None
        is_last = status == webhook_sender.REFUSED or call.failures >= len(RETRY_SECONDS)
        log.warning("webhook failed", job=call.job, cause=cause, gave_up=is_last)
        return None if is_last else RETRY_SECONDS[call.failures]

    def _order(
        self, call: webhooks.WebhookCall, view: dict[str, Any], text: str
    ) -> webhook_sender.Order:
        url, title = call.url, ""
        hosts = self._settings.webhook_hosts.lower().replace(",", " ").split()
        is_admins = members.is_admin(self._session.connection, view["user"])
        if address := address_in(url):  # the server is the admin's choice
            url, hosts, is_admins = _to(self._settings.mail_url or "", address), ["*"], True
        if is_http(url):
            text = _json_body(view, text, "idle" if call.is_idle else "end")
        elif url.lower().startswith("mailto"):
            title = f"mlsched: {view['id']} {'is idle' if call.is_idle else view['state']}"
        else:
            text = text.replace("@", "@\u200b")  # or a job's name could page a whole channel
        return {"url": url, "body": text, "title": title, "hosts": hosts, "is_admins": is_admins}


def _send(order: webhook_sender.Order) -> tuple[int, str]:
    """Returns the sender's exit status, and what it says went wrong."""
    command = [sys.executable, "-P", "-m", webhook_sender.__name__]
    try:
        sent = subprocess.run(
            command,
            input=json.dumps(order),
            capture_output=True,
            text=True,
            timeout=_SENDING_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, str(error)
    return sent.returncode, sent.stdout.strip()[-500:]


def _to(mail_url: str, address: str) -> str:
    server, _, query = mail_url.partition("?")
    return f"{server}?{urlencode([*parse_qsl(query), ('to', address)], quote_via=quote)}"


def _end_text(view: dict[str, Any]) -> str:
    cause = view["message"] or (view["reason"] != view["state"] and view["reason"])
    return f"{view['id']} ({view['name']}) {view['state']}" + (f": {cause}" if cause else "")


def _idle_text(job: Job, view: dict[str, Any], settings: Settings) -> str:
    gpus = f" on {wording.count(job.spec.total_gpus, 'GPU')}" if job.spec.gpus else ""
    length = wording.duration(view["idle_seconds"])
    text = f"{job.id} ({job.spec.name}) has been idle{gpus} for {length}"
    if not (timeout := timeout_seconds(job, settings)):
        return f"{text}; if you are done with it, run: mlsched cancel {job.id}"
    end = ", and otherwise ended" if job.spec.idle_timeout_seconds else ""
    return f"{text}; at {wording.duration(timeout)} it is suspended if others wait{end}"


def _json_body(view: dict[str, Any], text: str, event: str) -> str:
    """Slack and Mattermost read `text` as markup, and Discord `content` as Markdown."""
    content = re.sub(r"[\\*_~`|<>\[\]#]", r"\\\g<0>", text)[:_DISCORD_CHARACTERS]
    words = {"text": html.escape(text, quote=False), "content": content}
    more = {"event": event, "allowed_mentions": {"parse": []}}
    return msgspec.json.encode({name: view[name] for name in _FIELDS} | words | more).decode()

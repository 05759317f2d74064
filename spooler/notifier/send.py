"""Sends one message through Apprise, to all its URLs at once, and records how it went for each."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import apprise

from spooler.host.apprise_urls import service_for
from spooler.model.notification import NotifierRequest, record
from spooler.notifier.message import Message, compose

_SERVER_TAKES, _ANSWER_TAKES = 30.0, 20.0


def send(request: NotifierRequest) -> None:
    message = compose(request)
    services = [(position, service_for(url)) for position, url in request.urls]
    logging.disable(logging.NOTSET)  # Apprise collects a failure's cause from its log, which goes nowhere else
    with ThreadPoolExecutor(len(services)) as threads:
        list(threads.map(partial(_send_to, message), *zip(*services, strict=True)))


def _send_to(message: Message, position: int, service: apprise.NotifyBase | None) -> None:
    if service is None:
        record(url=position, cause="Apprise does not understand it")
        return
    # Apprise gives up on an answer after 4 s, so a slow server would get the message at every try.
    service.socket_read_timeout = max(service.socket_read_timeout, _ANSWER_TAKES)
    # A service without titles gets the title in the body, and Apprise adds a line break.
    body = message.body(service.body_maxlen - len(message.title) - 2)
    # With the format given, Apprise escapes the text for a service that takes HTML or Markdown.
    result = apprise.Apprise(service).notify(
        body, message.title, message.tone, body_format=apprise.NotifyFormat.TEXT, timeout=_SERVER_TAKES
    )
    record(url=position, cause="" if result else _cause(result))


def _cause(result: apprise.AppriseResult) -> str:
    """Why a try failed, in our own words. Apprise's may quote parts of the URL."""
    said = " ".join(entry.message for entry in result.logs())
    if result.status is apprise.AppriseResultStatus.TIMEOUT:
        return "the server did not answer in time"
    if code := re.search(r"error=([1-5]\d\d)\b", said):
        return f"the server answered {code[1]}"
    if re.search("connection error", said, re.IGNORECASE):
        return "the connection failed, timed out or was refused a login"
    return "the service did not take it"

"""A helper process delivers one alert, so that nobody else ever waits for its receiver."""

import base64
import os
import shlex
import signal
import subprocess
import time
import urllib.error
import urllib.request
from urllib.parse import unquote, urlsplit

from distlog.events.urls import is_url
from distlog.shutdown.child_process import JOB_SIGNALS, Parent, Request, die_at

_ANSWER_SECONDS = 10
_PROGRAM_SECONDS = 60
_PAUSES_SECONDS = (2, 8, 20, 60)  # before each further try
_MEANS_LATER = (429, 502, 503, 504)


class NotDelivered(Exception):
    """Its message never holds the URL, whose path is the key to a chat."""

    def __init__(self, reason: str, may_retry: bool = False) -> None:
        super().__init__(reason)
        self.may_retry = may_retry  # only where the receiver has certainly not taken the alert


def _post(url: str, body: bytes) -> None:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "distlog"}
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(unquote(login).encode()).decode()
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
    # It follows no redirect, since urllib would drop the body and then report a success.
    opener = urllib.request.OpenerDirector()
    for handler in ("ProxyHandler", "HTTPHandler", "HTTPSHandler"):
        opener.add_handler(getattr(urllib.request, handler)())
    try:
        status = opener.open(request, timeout=_ANSWER_SECONDS).status
    except urllib.error.URLError as error:
        raise NotDelivered(f"the receiver cannot be reached ({error.reason})", True) from None
    except TimeoutError:
        raise NotDelivered(f"the receiver gave no answer in {_ANSWER_SECONDS} s") from None
    except Exception as error:
        raise NotDelivered(f"the request failed with {type(error).__name__}") from None
    if status >= 300:
        raise NotDelivered(f"the receiver answered {status}", status in _MEANS_LATER)


def _run(command: str, body: bytes) -> None:
    """The arguments are never shown, since they may hold a key too."""
    try:
        done = subprocess.run(shlex.split(command), input=body, timeout=_PROGRAM_SECONDS)
    except OSError as error:
        raise NotDelivered(f"the program cannot be started ({error.strerror})") from None
    except subprocess.TimeoutExpired:
        raise NotDelivered(f"the program did not end in {_PROGRAM_SECONDS} s") from None
    if done.returncode:
        raise NotDelivered(f"the program exited with {done.returncode}")


def main() -> None:
    """Answers after the first try, with nothing or with what went wrong."""
    # A handler, unlike an ignored signal, is not passed on to the user's program.
    for number in JOB_SIGNALS:
        signal.signal(number, lambda *arguments: None)
    parent = Parent(Request)
    die_at(time.monotonic() + sum(_PAUSES_SECONDS) + _PROGRAM_SECONDS)
    target, body = parent.request.place.settings.alert, parent.request.subject.encode()
    pauses = () if parent.request.deadline else _PAUSES_SECONDS  # nothing lingers after the job
    for pause in (*pauses, None):
        try:
            (_post if is_url(target) else _run)(target, body)
        except NotDelivered as error:
            if not (pause and error.may_retry):
                parent.answer(str(error), is_result=True)
                break
            parent.answer(f"{error}, so distlog tries again", is_result=True)
            time.sleep(pause)
        else:
            parent.answer("", is_result=True)
            break
    os._exit(0)

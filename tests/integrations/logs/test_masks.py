"""What the job's filters, formatters and patchers have masked is in no file of its run."""

import contextlib
import copy
import io
import json
import logging
import logging.handlers
import os
import queue
import sys
import warnings

import pytest
from launching import messages
from loguru import logger
from run_files import holding

from distlog.integrations.logs import masks
from distlog.testing import run_ranks

CARD = "private" + "1"
log = logging.getLogger("job")


def mask(text):
    return text.replace(CARD, "***")


def mask_record(record):
    record.msg, record.args = mask(record.getMessage()), ()
    return True


def mask_arguments(record):
    record.args = tuple(mask(a) for a in record.args)
    return True


def mask_loguru(record):
    record["message"] = mask(record["message"])
    return True


class Masking(logging.Formatter):
    def format(self, record):
        return mask(super().format(record))


class MaskingACopy(logging.Formatter):
    def format(self, record):
        record = copy.copy(record)
        mask_record(record)
        return f"\x1b[31m{super().format(record)}\x1b[0m"


class MaskingJson(logging.Formatter):
    def format(self, record):
        fields = {"text": mask(record.getMessage()), "level": record.levelname, "owner": "***"}
        return json.dumps(fields)


class MaskingHandler(logging.StreamHandler):
    def format(self, record):
        return mask(super().format(record))


class IntoLoguru(logging.Handler):
    def emit(self, record):
        logger.log(record.levelname, record.getMessage())


def handler(formatter=logging.Formatter, filter=None, kind=logging.StreamHandler, level=0):
    made = kind(io.StringIO())
    made.setFormatter(formatter("%(asctime)s [%(name)s] %(message)s (%(filename)s)"))
    made.setLevel(level)
    if filter:
        made.addFilter(filter)
    return made


@contextlib.contextmanager
def behind_a_queue(*handlers):
    records = queue.Queue()
    log.addHandler(logging.handlers.QueueHandler(records))
    listener = logging.handlers.QueueListener(records, *handlers, respect_handler_level=True)
    listener.start()
    yield
    listener.stop()


def recorded(job, **settings):
    def main():
        logging.root.handlers.clear()  # pytest's
        logger.remove()
        log.setLevel(logging.DEBUG)
        job()

    run = run_ranks(main, 1, check=False, **settings)
    assert holding(run.path, CARD) == []
    return run


def into_loguru():
    log.addHandler(IntoLoguru())
    logger.configure(handlers=[{"sink": io.StringIO()}], patcher=mask_loguru)


LOGGING = {
    "a logger's filter": lambda: log.addFilter(mask_record),
    "a handler's filter": lambda: log.addHandler(handler(filter=mask_record)),
    "a filter of arguments": lambda: log.addHandler(handler(filter=mask_arguments)),
    "a formatter": lambda: log.addHandler(handler(Masking)),
    "a formatter of a copy": lambda: log.addHandler(handler(MaskingACopy)),
    "a JSON formatter": lambda: log.addHandler(handler(MaskingJson)),
    "a handler's format": lambda: log.addHandler(handler(kind=MaskingHandler)),
    "the first of two": lambda: log.handlers.extend([handler(Masking), handler()]),
    "the root's": lambda: (log.addHandler(handler()), logging.root.addHandler(handler(Masking))),
    "loguru's patcher": into_loguru,
}


def log_three_lines(warn=log.warning, field="%s"):
    warn(f"job connects with {field}", CARD)
    warn(f"{field} is the card", CARD)
    warn(f"größe:\nfrom {field} to here", CARD)


THREE_LINES = ["job connects with ***", "*** is the card", "größe:\nfrom *** to here"]


@pytest.mark.parametrize("set_up", LOGGING)
def test_a_masked_record_is_stored_as_it_was_shown_without_the_prefix(set_up):
    assert messages(recorded(lambda: (LOGGING[set_up](), log_three_lines()))) == THREE_LINES


def test_a_handler_behind_a_queue_masks_too():
    def job():
        with behind_a_queue(handler(Masking, level=logging.INFO)):
            log_three_lines()
            log.debug("sample %s", CARD)

    assert messages(recorded(job)) == THREE_LINES


def masked_copy_in_extra(record):
    record["extra"]["masked"] = mask(record["message"])
    return "{time} | {extra[masked]}\n"


LOGURU = {
    "a patcher": lambda: logger.configure(handlers=[{"sink": io.StringIO()}], patcher=mask_loguru),
    "a filter": lambda: logger.add(io.StringIO(), filter=mask_loguru),
    "an enqueued filter": lambda: logger.add(io.StringIO(), filter=mask_loguru, enqueue=True),
    "a format function": lambda: logger.add(io.StringIO(), format=masked_copy_in_extra),
    "a logging handler": lambda: logger.add(handler(Masking)),
}


@pytest.mark.parametrize("set_up", LOGURU)
def test_loguru_masks_stay(set_up):
    def job():
        LOGURU[set_up]()
        log_three_lines(logger.warning, "{}")
        logger.info("{card} of {user}", card=CARD, user="ann")

    run = recorded(job)
    assert messages(run) == [*THREE_LINES, "*** of ann"]
    assert run.events("log")[-1].data["extra"] == {"card": "<redacted>", "user": "ann"}


class MaskingErrors(logging.Formatter):
    def formatException(self, info):
        return mask(super().formatException(info))


def mask_error(record):
    record.exc_text, record.exc_info = MaskingErrors().formatException(record.exc_info), None
    return True


def fail():
    try:
        raise KeyError(f"no {CARD}")
    except KeyError as error:
        raise ValueError(f"refused {CARD}") from error


@pytest.mark.parametrize("how", [(Masking,), (MaskingErrors,), (logging.Formatter, mask_error)])
def test_a_masked_traceback_stays_masked(how):
    def job():
        log.addHandler(handler(*how))
        try:
            fail()
        except ValueError:
            log.exception("failed")

    [line] = recorded(job).events("log")
    assert line.data["message"] == "failed"
    assert (
        "in fail\n" in line.data["traceback"] and "KeyError: 'no ***'\n" in line.data["traceback"]
    )
    assert line.data["traceback"].rstrip().endswith("\nValueError: refused ***")


def test_an_error_that_was_logged_masked_stays_masked_when_the_rank_exits_on_it():
    def job():
        log.addHandler(handler(Masking))
        try:
            fail()
        except ValueError:
            log.exception("failed")
            with contextlib.suppress(SystemExit):
                sys.exit(1)
        os._exit(1)

    assert recorded(job).events("job.exception")[0].data["message"] == "refused <redacted>"


def test_a_captured_warning_stays_masked():
    def job():
        logging.root.addHandler(handler(Masking))
        logging.captureWarnings(True)
        warnings.simplefilter("always")
        warnings.warn(f"{CARD} expires soon", stacklevel=1)

    [message] = messages(recorded(job))
    # An old plotly, once it is imported, changes the space in every warning's format.
    assert message.split() == ["UserWarning:", "***", "expires", "soon"]


def test_extra_fields_stay_masked():
    def job():
        log.addHandler(handler(MaskingJson))
        log.info("paid with %s", CARD, extra={"card": CARD, "owner": "ann", "shard": 3})

    [line] = recorded(job).events("log")
    assert line.data["extra"] == {"card": "<redacted>", "owner": "<redacted>", "shard": 3}


def test_a_line_that_the_masks_never_saw_keeps_only_its_numbers():
    def job():
        log.addHandler(handler(filter=mask_record, level=logging.ERROR))
        log.info("step %d with %s", 3, CARD)
        logger.patch(mask_loguru).info("step {} with {}", 4, CARD)

    assert messages(recorded(job)) == ["step 3 with <str>", "step 4 with <str>"]


class Indenting(logging.Formatter):
    def format(self, record):
        return (
            super().format(record).replace("\n", "\n[job] ").replace("loss", "\x1b[1mloss\x1b[0m")
        )


class NumbersOnly(logging.Formatter):
    def format(self, record):
        return ",".join(map(str, record.args))


def add_rank(record):
    record.msg, record.rank = f"[rank 0] {record.msg}", 0
    return True


def test_handlers_that_mask_nothing_change_nothing():
    def job():
        log.handlers += [handler(Indenting), handler(NumbersOnly), handler(filter=add_rank)]
        log.info("step %d\nloss %.1f", 3, 0.5, extra={"split": "train"})
        log.handlers = [handler(filter=lambda record: False)]
        log.info("on %s", "another rank")

    first, second = recorded(job).events("log")
    assert (first.data["message"], first.data["extra"]) == ("step 3\nloss 0.5", {"split": "train"})
    assert second.data["message"] == "on another rank"


def test_a_loguru_traceback_that_nothing_masked_stays_whole():
    def job():
        logger.add(io.StringIO(), filter=lambda record: True)
        logger.catch(lambda: {}["shard 3"])()

    [line] = recorded(job).events("log")
    assert "<redacted>" not in str(line.data)
    assert line.data["traceback"].endswith("\nKeyError: 'shard 3'\n")


def test_a_line_is_stored_before_its_handler_kills_the_process():
    class Fatal(logging.StreamHandler):
        def flush(self):
            os.kill(os.getpid(), 9)

    def job():
        log.addHandler(handler(Masking, kind=Fatal))
        log.critical("lost %s", CARD)

    assert messages(recorded(job)) == ["lost ***"]


@pytest.mark.parametrize(
    ("level", "expected"),
    [(None, []), ("debug", ["above", "filtered", "sunk"]), ("0", ["above", "filtered", "sunk"])],
)
def test_a_debug_line_is_stored_if_it_is_shown_or_asked_for(level, expected):
    def job():
        log.handlers = [handler(level=logging.INFO)]
        log.debug("above")
        log.handlers = [handler(filter=lambda record: False), logging.NullHandler()]
        log.debug("filtered")
        logger.add(io.StringIO(), filter=lambda record: False)
        logger.debug("sunk")
        log.handlers = [handler()]
        log.debug("shown")
        logger.add(io.StringIO())
        logger.debug("shown too")

    assert messages(recorded(job, level=level)) == [*expected, "shown", "shown too"]


def test_only_what_a_child_prints_to_the_console_is_recorded():
    def job():
        for is_piped in (True, False):
            if not (child := os.fork()):
                if is_piped:
                    os.dup2(os.pipe()[1], 1)
                print(CARD if is_piped else "to the console", flush=True)
                os._exit(0)
            os.waitpid(child, 0)
        os.dup2(os.open("rank.log", os.O_CREAT | os.O_WRONLY), 1)
        print("the rank's own log")

    assert messages(recorded(job)) == ["to the console", "the rank's own log"]


def test_a_printed_private_key_is_not_recorded_line_by_line():
    begin, end = "-----BEGIN PRIVATE KEY-----", "-----END PRIVATE KEY-----"
    run = recorded(lambda: print(f"{begin}\n{CARD * 8}\n{CARD}\n{end}"))
    assert messages(run) == [begin, f"<redacted>{end}"]


@pytest.mark.parametrize(
    ("message", "output", "shown"),
    [
        ("card 4111 1111 1111 1111", "I card **** **** **** 1111", "card **** **** **** 1111"),
        ("mail ann@a.org", "INFO:job:mail [EMAIL REMOVED] (a.py)", "mail [EMAIL REMOVED]"),
        ("ann@b.org wrote", "INFO:job:*** wrote", "*** wrote"),
        ("key abcdef123456", "12:00 key abc...456", "key abc...456"),
        ("abcdef", "12:00 [REDACTED]", "[REDACTED]"),
        ("abcdef", "12:00,0.5", None),
    ],
)
def test_the_message_is_found_in_a_formatters_output(message, output, shown):
    assert masks.as_shown(message, output) == shown

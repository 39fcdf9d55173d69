"""Each line is recorded once, and the script's own logging works as it does without distlog."""

import textwrap

import pytest
from launching import messages, python, script

import distlog

pytestmark = pytest.mark.slow

PROLOGUE = """
import contextlib, copy, io, logging, logging.config, logging.handlers, os, queue, sys, warnings
import distlog
from loguru import logger
log = logging.getLogger("app")
distlog.event("begin")
"""
EVERY_WAY = """
log.warning("by %s", "logging")
logger.warning("by {}", "loguru")
warnings.warn("by warnings")
print("by", "print")
"""
PLAIN_SINK = 'logger.remove(); logger.add(sys.stderr, format="{name}:{line} {message}")\n'
SET_UPS = {
    "none": "",
    "basicConfig": 'logging.basicConfig(format="%(lineno)d %(message)s", stream=sys.stdout)',
    "force": "logging.basicConfig(); logging.basicConfig(force=True, format='! %(message)s')",
    "dictConfig": """
        logging.config.dictConfig({
            "version": 1,
            "handlers": {"out": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}},
            "loggers": {"app": {"handlers": ["out"]}},
            "root": {"handlers": ["out"]},
        })
    """,
    "cleared handlers": "logging.basicConfig(); logging.root.handlers.clear()",
    "no propagation": "log.propagate = False; log.addHandler(logging.StreamHandler())",
    "QueueListener": """
        import atexit
        records = queue.Queue()
        log.addHandler(logging.handlers.QueueHandler(records))
        listener = logging.handlers.QueueListener(records, logging.StreamHandler())
        listener.start()
        atexit.register(listener.stop)
    """,
    "QueueListener that goes through a logger": """
        import atexit, threading
        records = queue.Queue()
        log.addHandler(logging.handlers.QueueHandler(records))
        def listen():
            logging.getLogger("listener").handle(records.get())
        threading.Thread(target=listen).start()
    """,
    "captureWarnings": "logging.basicConfig(); logging.captureWarnings(True)",
    "rich": """
        from rich.logging import RichHandler
        logging.basicConfig(handlers=[RichHandler(show_time=False)])
    """,
    "loguru with no sink": "logger.remove()",
    "loguru enqueue": 'logger.remove(); logger.add(sys.stderr, format="{message}", enqueue=True)',
    "loguru's own level": 'logger.level("AUDIT", no=33, color="<red>")',
    "loguru shown": "assert '[(id=1' in repr(logger)",
    "loguru copied": "logger.remove(); logger = copy.deepcopy(logger)",
    "loguru's unwanted bad format": """
        logger.remove()
        logger.add(sys.stderr, level="WARNING", format="{message}")
        logger.info("{missing}", 1)
    """,
    "InterceptHandler": """
        class Intercept(logging.Handler):
            def emit(self, record):
                frame, depth = sys._getframe(), 0
                while depth == 0 or frame.f_code.co_filename == logging.__file__:
                    frame, depth = frame.f_back, depth + 1
                logger.opt(depth=depth).log(record.levelname, record.getMessage())
        logging.basicConfig(handlers=[Intercept()], level=0, force=True)
    """,
    "loguru into logging": """
        class Propagate(logging.Handler):
            def emit(self, record):
                logging.getLogger(record.name).handle(record)
        logger.add(Propagate(), format="{message}")
    """,
    "stdout into a logger": """
        class ToLogger:
            line = ""
            def write(self, text):
                *lines, self.line = (self.line + text).split("\\n")
                for line in lines:
                    log.warning(line)
            def flush(self):
                pass
        logging.basicConfig(stream=sys.stdout)
        sys.stdout = ToLogger()
    """,
    "stdout rewrapped": "sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')",
    "stdout detached": "sys.stdout = io.TextIOWrapper(sys.stdout.detach(), line_buffering=True)",
    "stdout opened": "sys.stdout = open(sys.stdout.fileno(), 'w', buffering=1, closefd=False)",
    "stdout reopened": "sys.stdout = os.fdopen(sys.stdout.fileno(), 'w', buffering=1)",
}


def own_lines(job):
    """Sorted, since a queue's thread prints when it likes."""
    lines = [line for line in job.stderr.splitlines() if not line.startswith("distlog: ")]
    return job.stdout, sorted(lines)


def recorded(source, **variables):
    python(script(PROLOGUE + textwrap.dedent(source)), **variables).wait()
    return distlog.load()


@pytest.mark.parametrize("set_up", SET_UPS)
def test_each_line_is_recorded_once_and_the_output_is_unchanged(set_up):
    job = script(PROLOGUE + PLAIN_SINK + textwrap.dedent(SET_UPS[set_up]) + EVERY_WAY)
    on, off = python(job), python(job, DISTLOG=None)
    assert own_lines(on.wait()) == own_lines(off.wait())
    expected = ["by logging", "by loguru", "UserWarning: by warnings", "by print"]
    assert messages(distlog.load()) == expected


def test_loguru_hands_out_its_usual_ids():
    run = recorded("""
        logger.remove(0)
        print(logger.add(sys.stderr))
        logger.debug("once")
    """)
    assert messages(run) == ["1", "once"]


def test_a_bad_loguru_format_still_raises_when_a_sink_wants_it():
    run = recorded("""
        try:
            logger.info("{missing}", 1)
        except (KeyError, ValueError):
            print("raised")
    """)
    assert messages(run) == ["raised"]


def test_a_line_that_the_script_would_not_format_reads_no_tensor_and_calls_nothing():
    run = recorded("""
        import torch

        class OnDevice(torch.Tensor):
            def __format__(self, spec=""):
                print("synced")
                return "0.5"

            __str__ = __repr__ = __format__

        loss = torch.empty((), device="meta").as_subclass(OnDevice)
        logging.basicConfig(level=logging.DEBUG)
        logging.root.handlers[0].setLevel(logging.WARNING)
        logger.remove()
        log.info("logging %s of %d in %s", loss, 7, ["a"])
        logger.info("loguru {:.2f} of {} and {:.1f}", loss, 7, torch.tensor(0.5))
        logger.opt(lazy=True).info("lazy {}", lambda: print("called"))
        logger.info("attribute {0.real}", 3 + 4j)
    """)
    first, second, *rest = messages(run)
    assert (first, second) == ("logging <OnDevice> of 7 in ['a']", "loguru <OnDevice> of 7 and 0.5")
    assert rest == ["lazy <lazy>", "attribute 3.0"]


COUNTED = """
calls = []
class Meter:
    def __str__(self):
        calls.append("str")
        return f"call {len(calls)}"
    __repr__ = __str__
    def __format__(self, spec):
        return str(self)
class Failure(Exception):
    __str__ = Meter.__str__
def lazy():
    calls.append("lazy")
    return 1
def log_in_every_way():
    log.warning("%s and %.1f", Meter(), 0.5)
    log.warning(Meter())
    log.warning("%(a)s", {"a": [Meter()]}, extra={"meter": Meter()})
    log.error("failed", exc_info=Failure("disk"))
    patched = logger.patch(lambda record: lazy())
    patched.bind(meter=Meter()).warning("{} and {m:>9}", Meter(), m=Meter())
    logger.opt(lazy=True).warning("{}", lazy)
    logger.opt(exception=Failure("disk")).warning(Meter())
    os.write(1, repr(calls).encode())
"""
HANDLERS = {
    "none that formats": "log.addHandler(logging.NullHandler()); logger.remove()",
    "one each": "logging.basicConfig()",
    "two": "logging.basicConfig(); log.addHandler(logging.StreamHandler())",
    "filtered out": """
        logging.basicConfig()
        logging.root.handlers[0].addFilter(lambda record: False)
        logger.configure(handlers=[], patcher=lambda record: lazy())
    """,
    "another library's handle": """
        handle = logging.Logger.handle
        logging.Logger.handle = lambda self, record: handle(self, record)
        logging.basicConfig()
        if os.environ.get("LATE"):
            distlog.init()
    """,
}


@pytest.mark.parametrize("handlers", HANDLERS)
def test_the_scripts_code_runs_as_often_as_without_distlog(handlers):
    job = script(PROLOGUE + COUNTED + textwrap.dedent(HANDLERS[handlers]) + "\nlog_in_every_way()")
    on = python(job, DISTLOG=None, LATE=1) if "another" in handlers else python(job)
    assert on.wait().stdout == python(job, DISTLOG=None).wait().stdout
    lines = messages(distlog.load())
    if handlers in ("none that formats", "filtered out"):
        by_type = ["<Meter> and 0.5", "<Meter>", "[<Meter>]", "failed", "<Meter> and <Meter>"]
        assert lines == [*by_type, "<lazy>", "<Meter>"]
    else:
        assert len(lines) == 7 and lines[0] == "call 1 and 0.5"


@pytest.mark.parametrize("name", ["rewrapped", "detached", "opened", "reopened"])
def test_the_first_line_of_a_reopened_console_is_recorded(name):
    assert messages(recorded(f"{SET_UPS[f'stdout {name}']}\nprint('first')")) == ["first"]


def test_lines_that_overflow_before_the_run_opens_are_counted():
    job = script("for n in range(10_500): print(n)\nimport distlog; distlog.event('now')")
    python(job).wait()
    assert messages(distlog.load()) == [str(n) for n in range(500, 10_500)]
    assert "500 dropped events" in distlog.load().findings[0].summary


def test_only_the_last_redraw_of_a_progress_bar_is_recorded():
    run = recorded("""
        from tqdm import tqdm
        for _ in tqdm(range(50), mininterval=0, bar_format="{n} of {total}"):
            pass
    """)
    assert messages(run) == ["50 of 50"]


@pytest.mark.every_torch
def test_a_record_keeps_its_logger_site_extra_and_traceback():
    [event] = recorded("""
        try:
            1 / 0
        except ZeroDivisionError:
            log.exception("failed", extra={"shard": 3})
    """).events("log")
    assert event.data.pop("traceback").endswith("ZeroDivisionError: division by zero\n")
    assert event.data == {
        "level": "ERROR",
        "message": "failed",
        "source": "logging",
        "logger": "app",
        "site": "job.py:11",
        "extra": {"shard": 3},
    }


def test_a_last_line_with_no_newline_is_recorded():
    assert messages(recorded("print('cut', end='')")) == ["cut"]


def test_the_level_setting_leaves_out_lower_records_and_printed_lines():
    run = recorded("print('a'); logger.info('b'); log.error('c')", DISTLOG_LEVEL="warning")
    assert messages(run) == ["c"]


def test_init_finds_the_real_stream_behind_a_tee():
    job = script("""
        import sys, types, distlog
        sys.stdout = types.SimpleNamespace(write=lambda t: sys.__stdout__.write(t), flush=int)
        distlog.init()
        print("through the tee")
    """)
    python(job, DISTLOG=None).wait()
    assert messages(distlog.load()) == ["through the tee"]

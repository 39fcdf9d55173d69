"""One event, and one `logging` line."""

import logging
import os
import time

import loguru
import msgspec
import orjson
import structlog

import distlog
from benchmarks.measuring import interleaved, report

CALLS, ROUNDS = 2000, 41


def microseconds(log):
    def measure():
        start = time.perf_counter()
        for i in range(CALLS):
            log("batch", index=i, loss=0.25, table="t_user", rows=100_000, lr=0.01, phase="train")
        return (time.perf_counter() - start) / CALLS * 1e6

    return measure


def hooked_methods():
    names = {logging.Logger: "handle", logging.Handler: "format", logging.LogRecord: "getMessage"}
    return [(owner, name, vars(owner)[name]) for owner, name in names.items()]


WITHOUT_DISTLOG = hooked_methods()


def empty(kind, /, **fields):
    pass


def floor(kind, /, **fields):
    """The least that gives a timed, typed line which survives SIGKILL."""
    os.write(FLOOR_FD, encode({"time": time.time(), "kind": kind, "data": fields}) + b"\n")


def careful_floor(kind, /, **fields):
    """With the least that keeps a NaN, lets equal events fold, and spares the job's own files."""
    for value in fields.values():
        if type(value) is float and value - value:
            raise ValueError("this would be written as null")
    line = encode_sorted({"time": time.time(), "kind": kind, "data": fields})
    os.lseek(FLOOR_FD, 0, os.SEEK_CUR)
    os.write(FLOOR_FD, line + b"\n")


def logging_line(logger, methods):
    def measure():
        for owner, name, method in methods:
            setattr(owner, name, method)
        start = time.perf_counter()
        for i in range(CALLS):
            logger.info("step %d has loss %.3f", i, 0.25)
        return (time.perf_counter() - start) / CALLS * 1e6

    return measure


def logger_with(name, handler):
    logger = logging.getLogger(name)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    return logger


FLOOR_FD, encode = os.open("floor.jsonl", os.O_WRONLY | os.O_CREAT), msgspec.json.Encoder().encode
encode_sorted = msgspec.json.Encoder(order="deterministic").encode
off = interleaved({"off": microseconds(distlog.event), "empty": microseconds(empty)}, ROUNDS)
report(
    "event, off / empty function",
    off["off"] / off["empty"],
    at_most=1.5,
    detail=f"{off['off']:.2f} us",
)

with open("structlog.jsonl", "wb") as file:
    structlog.configure(
        cache_logger_on_first_use=True,
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            structlog.processors.TimeStamper(fmt="iso", utc=True),
            structlog.processors.JSONRenderer(serializer=orjson.dumps),
        ],
        logger_factory=structlog.BytesLoggerFactory(file),
    )
    distlog.init()
    loguru.logger.remove()
    loguru.logger.add("loguru.jsonl", serialize=True)
    loguru.logger._core.handlers.pop(-1)  # loguru alone, without distlog's handler
    loggers = {
        "distlog": distlog.event,
        "floor": floor,
        "careful": careful_floor,
        "structlog": structlog.get_logger().bind().info,
        "loguru": loguru.logger.info,
    }
    us = interleaved({name: microseconds(log) for name, log in loggers.items()}, ROUNDS)
ours = us["distlog"]
report("event / msgspec and os.write", ours / us["floor"], at_most=1.4, detail=f"{ours:.2f} us")
report("  the least with its checks / the same", us["careful"] / us["floor"], at_most=1.4)
report("structlog / event", us["structlog"] / ours, at_least=2, detail=f"{us['structlog']:.1f} us")
report("loguru / event", us["loguru"] / ours, at_least=12, detail=f"{us['loguru']:.1f} us")

silent = logger_with("silent", logging.NullHandler())
to_file = logger_with("to_file", logging.FileHandler("logging.log"))
lines = {
    "bare": (silent, WITHOUT_DISTLOG),
    "distlog": (silent, hooked_methods()),
    "file": (to_file, WITHOUT_DISTLOG),
}
us = interleaved({name: logging_line(*how) for name, how in lines.items()}, ROUNDS)
ours, theirs = us["distlog"] - us["bare"], us["file"] - us["bare"]
report("logging line: added / FileHandler's", ours / theirs, at_most=1, detail=f"{ours:.1f} us")

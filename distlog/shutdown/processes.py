"""How distlog's own processes start: the node process, the merge, exports and copies."""

import os
import signal
import sys


def own_command(module: str, as_orphan: bool = False) -> list[str]:
    # With -m, a file of the user's in the working directory could shadow a library.
    package_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    code = "import sys; sys.path[0] = sys.argv[1]; sys.path.append(sys.path.pop(0)); "
    if as_orphan:
        code += "import os; os.fork() and os._exit(0); "
    return [sys.executable, "-c", f"{code}from {module} import main; main()", package_root]


def own_environment() -> dict[str, str]:
    return {**os.environ, "DISTLOG": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def leave_signals_to_parent() -> None:
    """A scheduler signals every process of a job, and these still have work to do then."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)

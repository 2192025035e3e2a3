"""The `neurosvm` command. This is the only package that prints, and that knows the spellings of the options."""

import io
import os
import signal
import sys
from collections.abc import Sequence

from neurosvm.cli.commands import run_command
from neurosvm.cli.messages import console_logging, print_error
from neurosvm.cli.parser import parse_arguments
from neurosvm.errors import IncompleteError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `neurosvm` command.

    Parameters
    ----------
    argv : sequence of str, optional
        The arguments after the program name. By default, those of the process.

    Returns
    -------
    int
        The exit status: 0 on success, 1 if a scan or the system failed, 2 for invalid input, 130 if interrupted.
    """
    # neurosvm's own threads do the parallel work; BLAS threads would only busy-wait.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an unencodable label must not fail a finished run
    # A scheduler's SIGTERM then raises KeyboardInterrupt, which removes partial files as it propagates.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with console_logging():
            arguments = parse_arguments(sys.argv[1:] if argv is None else list(argv))
            return run_command(arguments)
    except InputError as error:
        print_error(str(error))
        return 2
    except MemoryError as error:
        print_error(f"out of memory: {error}")
        return 1
    except (OSError, IncompleteError) as error:
        print_error(str(error))
        return 1
    except KeyboardInterrupt:
        print("neurosvm: interrupted; finished scans and permutations are kept", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)

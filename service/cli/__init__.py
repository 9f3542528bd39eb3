"""The `topwork` command."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from cyclopts import CycloptsError, UnknownOptionError
from pydantic import ValidationError

from topwork.finetune.core.errors import TO_USE_LESS_MEMORY, InputError, NothingTrained, printable
from topwork.finetune.core.recipe import explain, instead_of
from topwork.service.cli.commands import app
from topwork.service.process import run_and_exit, start_the_clock


def run() -> None:
    run_and_exit(main)


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 when done, 2 when the input or options are at fault, and 1 for anything else."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console has every letter.
    if arguments is None:
        start_the_clock()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _in_any_team() as is_leader:
            if is_leader:
                app(arguments, exit_on_error=False, print_error=False, result_action="return_value")
    except UnknownOptionError as error:
        option = error.token.keyword or error.token.value
        hint = instead_of(option)
        return _fail(f'There is no option "{option}".{hint}' if hint else str(error), 2)
    except CycloptsError as error:
        cause = error.__cause__
        return _fail(explain(cause) if isinstance(cause, ValidationError) else str(error), 2)
    except InputError as error:
        return _fail(str(error), 2)
    except (OSError, NothingTrained) as error:
        return _fail(str(error), 1)
    except (MemoryError, RuntimeError) as error:
        from topwork.finetune.backbones.hardware import is_out_of_memory  # It imports PyTorch.

        if not is_out_of_memory(error):
            raise
        return _fail(f"Ran out of memory. {TO_USE_LESS_MEMORY}.", 1)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    return 0


def _in_any_team() -> AbstractContextManager[bool]:
    """torchrun and accelerate launch set these."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        return nullcontext(True)
    from topwork.finetune import team

    return team.launched()


def _fail(message: str, status: int) -> int:
    print(f"Error: {printable(message)}", file=sys.stderr)
    return status

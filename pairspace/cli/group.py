"""What all commands share: help grouped by task, notes on stderr, and mistakes without a traceback."""

import errno
import io
import logging
import re
import sys
from typing import Any

import click

from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.plugins import PLUGINS, blame

_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Free some disk space, and run the same command again."),
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose a folder that can be written.",
}
_TO_SAVE_MEMORY = {
    "extract": "Lower --size or --views, or choose a smaller --backbone",
    "finetune": "Lower --batch-size or --size, or train fewer stages with --unfreeze",
    "fit": "Pass --recipe quick, or use `extract` and then `train`, which needs less than `fit`",
    **dict.fromkeys(
        ("train", "sweep", "ablate", "baselines"),
        "Lower --batch-size or --widths, or pass --window 65536 or --no-cuda-graph (or --no-stack to a sweep)",
    ),
}


class Commands(click.Group):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sections: dict[str, tuple[click.Command, ...]] = {}

    def add_section(self, title: str, *commands: click.Command) -> None:
        self.sections[title] = commands
        for command in commands:
            self.add_command(command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in self.sections.items():
            with formatter.section(title):
                formatter.write_dl([(f"{command.name:<11}", command.get_short_help_str(90)) for command in commands])

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
            sys.stdout.reconfigure(errors="backslashreplace")  # a label that the terminal cannot show is no error
        log = logging.getLogger("pairspace")
        handler = _Notes()
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except PairspaceError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            click.echo("\nStopped. Run the same command again to resume.", err=True)
            ctx.exit(130)
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise  # click ends quietly when the reader of stdout has gone
            cause = ": ".join(str(part) for part in (error.filename, error.strerror or first_line(error)) if part)
            raise click.ClickException(f"{cause}. {_REMEDIES.get(error.errno or 0, 'Check the path.')}") from error
        except click.NoSuchOption as error:
            if error.option_name == "--plugin":
                raise click.UsageError("Put --plugin before the command: pairspace --plugin FILE COMMAND.") from error
            if error.ctx and any("--set" in parameter.opts for parameter in error.ctx.command.params):
                name = error.option_name.lstrip("-").replace("-", "_")
                hint = f"If it is an option of the head, give it as --set {name}=VALUE."
                raise click.UsageError(f"{error.format_message()} {hint}", error.ctx) from error
            raise
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            if "DataLoader worker" in str(error) or "Pin memory thread" in str(error):
                raise click.ClickException(
                    "A process that decodes photos died, most often for lack of memory or of room in /dev/shm. "
                    "What was done is kept: run the same command again."
                ) from error
            if isinstance(error, MemoryError) or re.search("out of memory|allocate memory|bad_alloc", str(error)):
                remedy = _TO_SAVE_MEMORY.get(ctx.invoked_subcommand or "", "Close other programs")
                if re.search("CUDA|MPS", str(error)):
                    raise click.ClickException(f"The GPU is out of memory. {remedy}. Or pass --device cpu.") from error
                raise click.ClickException(f"Out of memory. {remedy}.") from error
            if mistake := blame(error, users_modules()):
                raise click.ClickException(
                    f"Your head failed. {mistake}\nMend that, and run the same command again."
                ) from error
            raise
        finally:
            log.removeHandler(handler)


def users_modules() -> set[str]:
    """The modules of plugins and of heads that are not ours."""
    heads = getattr(sys.modules.get("pairspace.heads"), "HEADS", {}).values()
    modules = {base.__module__ for head in heads for base in getattr(head, "__mro__", ())}
    return {*PLUGINS, *(name for name in modules if name.split(".")[0] not in ("pairspace", "torch"))}


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with tqdm.external_write_mode():  # lifts any progress bar out of the way
            click.echo(prefix + record.getMessage(), err=True)

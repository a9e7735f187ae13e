"""What all commands share: help grouped by task, notes on stderr, and mistakes without a traceback."""

import errno
import logging
from typing import Any

import click

from pairspace.errors import PairspaceError, first_line

_REMEDIES = {
    errno.ENOSPC: "Free some disk space, and run the same command again.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose a folder that can be written.",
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
        log, handler = logging.getLogger("pairspace"), _Notes()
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
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not any(
                words in str(error) for words in ("out of memory", "allocate memory")
            ):
                raise
            raise click.ClickException(
                "Out of memory. Lower --batch-size or --widths, pass --no-stack to a sweep, or use another --device."
            ) from error
        finally:
            log.removeHandler(handler)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with tqdm.external_write_mode():  # lifts any progress bar out of the way
            click.echo(prefix + record.getMessage(), err=True)

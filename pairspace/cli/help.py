"""A command's help, with its options in groups."""

from collections import defaultdict
from functools import partial

import click

from pairspace.cli.options import SETTING_FLAGS

MAIN = "Options"
_GROUPS = {  # in the order of the help, each with its parameters that are no settings
    "Your own data": "pattern column images missing",
    "Backbone": "backbone weights view size",
    "Head": "assignments",
    "Features": "dtype",
    "Fine-tuning": "",
    "Training": "",
    "Schedule": "",
    "Mask": "",
    "Partial labels": "",
    "Hardware": "device cuda_graph stack jobs engine slurm",
}
_GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}
_GROUP_OF |= {name: setting.metadata["group"] for name, setting in SETTING_FLAGS.items()}
_FEW = 10  # options, which need no groups


def option_groups(command: click.Command) -> dict[str, list[click.Option]]:
    """A command's options by heading. An option that would be alone in its group is a main one."""
    shown = [option for option in command.params if isinstance(option, click.Option)]
    titles = [_GROUP_OF.get(option.name or "", MAIN) if len(shown) > _FEW else MAIN for option in shown]
    groups = defaultdict(list)
    for title, option in zip(titles, shown, strict=True):
        groups[title if titles.count(title) > 1 else MAIN].append(option)
    return {title: groups[title] for title in (MAIN, *_GROUPS) if title in groups}


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = option_groups(self)
        main = [*groups.pop(MAIN, []), *filter(None, [self.get_help_option(ctx)])]
        for title, options in {MAIN: main, **groups}.items():
            with formatter.section(title):
                formatter.write_dl([row for option in options if (row := option.get_help_record(ctx))])


class Group(click.Group):
    command_class = Command


command = partial(click.command, cls=Command)
group = partial(click.group, cls=Group)

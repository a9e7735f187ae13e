"""A command's help, with its options in groups."""

from collections import defaultdict
from functools import partial

import click

from pairspace.settings import BUILT_IN_OPTIONS, FINETUNE_SETTINGS

MAIN = "Options"
_GROUPS = {  # by the names of parameters; any other is one of the command's main options
    "Your own data": "pattern column images missing",
    "Backbone": "backbone weights view size",
    "Head": " ".join(["head pairs", *BUILT_IN_OPTIONS]),
    "Features": "layers augment standardise power window views dtype",
    "Fine-tuning": " ".join(FINETUNE_SETTINGS),
    "Training": "seed epochs patience select average batch_size lr weight_decay optimizer momentum clip folds",
    "Schedule": "schedule warmup step_epochs step_factor",
    "Mask": "feasibility threshold mask_seen",
    "Partial labels": "partial partial_seed pseudo_labels confidence",
    "Hardware": "device precision cuda_graph stack jobs engine slurm",
}
_GROUP_OF = {name: title for title, names in _GROUPS.items() for name in names.split()}
_FEW = 10  # options, which need no groups


def option_groups(command: click.Command) -> dict[str, list[click.Option]]:
    """Those that its help shows. An option that would be alone in its group is a main one."""
    shown = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
    titles = [_GROUP_OF.get(each.name or "", MAIN) if len(shown) > _FEW else MAIN for each in shown]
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
                formatter.write_dl([row for each in options if (row := each.get_help_record(ctx))])


class Group(click.Group):
    command_class = Command


command, group = partial(click.command, cls=Command), partial(click.group, cls=Group)

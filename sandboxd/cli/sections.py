"""Help in sections, for the two lists that are too long to read as one."""

import click

from sandboxd.cli.options import SECTIONS

_COMMANDS = {
    "Running": "run ps stop diff apply discard leases".split(),
    "Records": "logs report verify key console".split(),
    "Policies": "suggest ecosystems enclave".split(),
    "Workflows and their outputs": "compile workflow outputs outcomes lessons".split(),
    "This machine": "doctor serve reload completion".split(),
}


class Main(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, names in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


class Run(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {each.opts[0]: each.get_help_record(ctx) for each in self.params}
        for title, options in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([record for each in options if (record := records[f"--{each.name}"])], col_max=26)

"""Has each tree that a run wrote directly searched for planted repositories. See jail/sweeping.py."""

from sandboxd.errors import Refusal, explain
from sandboxd.jail.sweeping import DirectTree, Sweep, Swept
from sandboxd.processes.privileges import User
from sandboxd.records.events import Event, WorkspaceSettled
from sandboxd.runs.workshop import Errands
from sandboxd.workspace.types import TreeReport, Withheld


async def sweep_all(errands: Errands, caller: User, trees: list[DirectTree], since_ns: int) -> list[Event]:
    """An event for each tree of which there is something to say."""
    outcomes: list[Event] = []
    for tree in {each.path: each for each in trees}.values():
        try:
            report = (await errands.run(Sweep(caller, tree, since_ns), Swept))[0].report
        except (Refusal, OSError) as error:
            problem = f"it could not be searched for planted repositories ({explain(error)}); run no git there"
            report = TreeReport(withheld=[Withheld(tree.path, problem)], withheld_count=1)
        if report.withheld:
            outcomes.append(WorkspaceSettled(tree.path, "applied", report))
    return outcomes

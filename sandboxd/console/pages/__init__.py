"""Each page and action. They block, so the server calls them on threads."""

from sandboxd.console.pages import approvals, feedback, runs, starting, totals

ROUTES = [route for part in (totals, runs, approvals, feedback, starting) for route in part.ROUTES]

"""How an agent reports on its own work. These are on unless the policy turns them off, and go to the job's summary."""

from sandboxd.outputs.declaration import OutputType, body, flag, line, names, text

_AS_AN_ISSUE = {
    "create-issue": flag(False, "Report it in an issue too, which needs `issues: write`"),
    "title-prefix": text("Of that issue"),
    "labels": names("Of that issue", []),
}

TYPES = [
    OutputType(
        "noop",
        "Say that the work is done and that nothing needs to be written.",
        {"message": body("What was found.")},
        {"report-as-issue": flag(False, "Report it in an issue too, which needs `issues: write`")},
    ),
    OutputType(
        "missing_tool",
        "Report a tool that the task needs and that is not there.",
        {
            "reason": line("Why it is needed.", required=True, length=256),
            "tool": line("Its name."),
            "alternatives": body("What would do instead.", required=False, length=512),
        },
        _AS_AN_ISSUE,
        max=20,
    ),
    OutputType(
        "missing_data",
        "Report information that the task needs and that is not there.",
        {
            "data_type": line("What is missing."),
            "reason": line("Why it is needed.", length=256),
            "context": body("Where it was sought.", required=False, length=1024),
            "alternatives": body("What would do instead.", required=False, length=512),
        },
        _AS_AN_ISSUE,
        max=20,
    ),
    OutputType(
        "report_incomplete",
        "Report that the task could not be finished.",
        {"reason": body("Why.", length=1024), "details": body("More about it.", required=False)},
        _AS_AN_ISSUE,
        max=5,
    ),
]

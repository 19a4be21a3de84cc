"""The options that pytest and the command line share. pytest puts "attn-" before each name."""

# name: (metavar, help).
OPTIONS = {
    "seed": ("N", "Fixes the sequence of cases (default 0)."),
    "time": ("SECONDS", "Search time for each backend. Start-up and shrinking come on top."),
    "timeout": ("SECONDS", "A call that takes longer has hung (default 60)."),
    "device": ("DEVICE", "cpu, cuda or cuda:N (default: a GPU if there is one)."),
    "profile": ("NAME", "quick (2 s of search), default (20 s) or deep (300 s)."),
    "report": ("DIR", "Where reports and repro scripts go (default attncheck-report)."),
    "strict": (None, "Known findings fail too."),
    "ledger": ("FILE", "Your own known findings."),
    "cases": ("DIR", "Saved findings to run first, as a regression suite."),
    "model": ("FILE", "A Hugging Face config.json: most of the search goes to that model's shapes."),
    "shard": ("I/N", "Search the I-th of N parts. `attncheck merge` joins the reports."),
}
BACKEND_HELP = "Check a backend: a name from `attncheck backends`, or module:function. Repeatable."

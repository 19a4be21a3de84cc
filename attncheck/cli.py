"""The command line. Each command imports the engine only when it runs, so that --help is instant."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from attncheck import __version__
from attncheck.harness.errors import UsageError
from attncheck.options import BACKEND_HELP, OPTIONS

SIDE_HELP = "a Python interpreter, a project's folder, a requirements file, or requirements such as 'torch==2.14.1'."
EXISTING = click.Path(exists=True, path_type=Path)
INTERRUPTED, INTERNAL, USAGE = 2, 3, 4


def settings_options(*names: str) -> Callable[[Any], Any]:
    def decorate(command: Any) -> Any:
        for name in reversed(names or OPTIONS):
            metavar, text = OPTIONS[name]
            kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True, "default": None}
            command = click.option(f"--{name}", f"--attn-{name}", name, help=text, **kind)(command)
        return command

    return decorate


def _progress(text: str) -> None:
    click.echo(text, err=True)


def _finish(report: Any, journal: Any) -> int:
    from attncheck.reports.terminal import summary_text

    status = journal.finish(report)
    click.echo(summary_text(report, None if journal.error else journal.folder))
    if journal.error:
        click.echo(f"attncheck: {journal.error}", err=True)
    return int(status)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def commands() -> None:
    """Property-based correctness checks for attention kernels. Start with: attncheck run --backend sdpa

    Exit status: 0 checked and clean, 1 findings, 2 interrupted, 3 incomplete, 4 bad usage, 5 too little checked.
    """


@commands.command()
@click.argument("names", nargs=-1, metavar="[BACKEND]...")
@click.option("--backend", "backends", multiple=True, metavar="NAME", help=BACKEND_HELP)
@click.option("-k", "--property", "properties", multiple=True, metavar="NAME", help="Only this property. Repeatable.")
@click.option("-x", "stop_at_first", is_flag=True, help="Stop at the first finding.")
@click.option("--on", "side", metavar="SIDE", help=f"Run in another environment: {SIDE_HELP}")
@settings_options()
def run(
    names: tuple[str, ...],
    backends: tuple[str, ...],
    properties: tuple[str, ...],
    stop_at_first: bool,
    side: str | None,
    **options: Any,
) -> int:
    """Check backends, as `pytest --backend` does."""
    from attncheck import engine
    from attncheck.harness.data.settings import read_settings
    from attncheck.harness.worker.environments import interpreter_for
    from attncheck.reports.merge import merge
    from attncheck.reports.terminal import header

    if not names + backends:
        raise UsageError("name a backend, as in `attncheck run --backend sdpa`. `attncheck backends` lists them.")
    settings = read_settings(options)
    targets = [engine.target_of(name) for name in dict.fromkeys(names + backends)]
    journal = engine.journal_for(settings)
    journal.begin()
    reports, python = [], interpreter_for(side, _progress) if side else None
    for target in targets:
        try:
            with engine.opened(target._replace(python=python), settings) as subject:
                chosen = engine.select(properties or None, subject.spec.kind_name)
                click.echo(header(subject, settings))
                reports.append(engine.examine(subject, chosen, settings, journal, stop_at_first, _progress))
        except UsageError as error:
            if not reports:
                raise
            reports.append(engine.unusable(target.name, chosen, settings, error))  # keeps the others' findings
        if reports[-1].runs[0].interrupted:
            break
    return _finish(merge(reports), journal)


@commands.command()
@click.option("--backend", required=True, metavar="NAME", help="A name from `attncheck backends`, or module:function.")
@click.option("--old", required=True, metavar="SIDE", help=f"What you use now: {SIDE_HELP}")
@click.option("--new", required=True, metavar="SIDE", help="What you want to move to, in the same forms.")
@click.option("--only-model", is_flag=True, default=None, help="Fail only on what your --model can meet.")
@click.option("--max-drift", metavar="RISE", help="Fail if a dtype's peak error over bound rises by more than this.")
@settings_options("seed", "time", "timeout", "device", "profile", "report", "ledger", "cases", "model")
def gate(backend: str, old: str, new: str, **options: Any) -> int:
    """Compare two versions of a backend. Exits 1 on a regression."""
    from attncheck import engine
    from attncheck.gate import run_gate
    from attncheck.harness.data.settings import read_settings

    settings = read_settings(options)
    if settings.only_model and not settings.workload:
        raise UsageError("--only-model needs a model: add --model config.json, or [tool.attncheck.workload]")
    target, journal = engine.target_of(backend), engine.journal_for(settings)
    journal.begin()
    return _finish(run_gate(target, old, new, settings, journal, _progress), journal)


@commands.command()
@click.argument("paths", nargs=-1, required=True, type=EXISTING)
@click.option("--backend", metavar="NAME", help="Run on this backend instead of each finding's own.")
@click.option("--on", "side", metavar="SIDE", help=f"Run in another environment: {SIDE_HELP}")
@settings_options("device", "timeout")
def replay(paths: tuple[Path, ...], backend: str | None, side: str | None, **options: Any) -> int:
    """Rerun a saved finding, a report or a folder of them. Exits 1 if any still fails."""
    from attncheck.harness.data.settings import read_settings
    from attncheck.replay import replay

    return replay(paths, backend, side, read_settings(options), click.echo)


@commands.command()
@click.argument("finding", type=EXISTING)
@click.argument("sides", nargs=-1, required=True)
@click.option("--backend", metavar="NAME", help="Run on this backend instead of the finding's own.")
@settings_options("device", "timeout")
def bisect(finding: Path, sides: tuple[str, ...], backend: str | None, **options: Any) -> int:
    """Name the first of SIDES, oldest first, on which a saved FINDING fails. Exits 1 if there is none.

    A side is a Python interpreter, a requirements file, requirements, or a torch version such as 2.7.1.
    """
    from attncheck.harness.data.settings import read_settings
    from attncheck.replay import bisect

    return bisect(finding, sides, backend, read_settings(options), click.echo)


@commands.command()
@click.argument("backend", metavar="MODULE:FUNCTION")
@settings_options("device", "timeout")
def discover(backend: str, **options: Any) -> int:
    """Print the decorator that fits a function. Exits 1 if a fault remains that no convention explains."""
    from attncheck import engine
    from attncheck.harness.data.settings import read_settings

    text, status = engine.discover(engine.target_of(backend), read_settings(options))
    click.echo(text)
    return status


@commands.command()
@click.argument("folders", nargs=-1, required=True, type=EXISTING)
@settings_options("report")
def merge(folders: tuple[Path, ...], **options: Any) -> int:
    """Join the reports of several shards or backends. A missing shard is never a pass."""
    from attncheck import engine
    from attncheck.harness.data.settings import read_settings
    from attncheck.reports.folder import read_report
    from attncheck.reports.merge import merge, missing_shards

    journal = engine.journal_for(read_settings(options))
    inputs = {(path if path.is_dir() else path.parent).resolve() for path in folders}
    if journal.folder and journal.folder.resolve() not in inputs:
        journal.begin()
    report = merge([read_report(folder) for folder in folders])
    report.missing_shards += missing_shards(report)
    return _finish(report, journal)


@commands.command()
@click.option("--check", is_flag=True, help="Load each one, and say whether it can run here.")
def backends(check: bool) -> int:
    """List the backends' names."""
    from attncheck import adapters, engine
    from attncheck.harness.data.settings import Settings
    from attncheck.reports.rendering import versions

    for name, place in adapters.registered().items():
        about = place
        try:
            if check:
                with engine.opened(engine.target_of(name), Settings()) as subject:
                    about = f"ready on {subject.device}: {versions(subject.versions)}"
        except UsageError as error:
            about = str(error)
        click.echo(f"{name:<22}{about}")
    return 0


def main() -> None:
    """Status 1 is kept for findings, so no other way to end may use it."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = commands.main(standalone_mode=False, prog_name="attncheck")
    except UsageError as error:
        click.echo(f"attncheck: {error}", err=True)
        status = USAGE
    except click.ClickException as error:
        error.show()
        status = USAGE
    except click.Abort:
        status = INTERRUPTED
    except Exception:
        sys.excepthook(*sys.exc_info())
        status = INTERNAL
    sys.exit(int(status or 0))

"""The commands and their options."""

import itertools
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

import click
from rich.console import Console

from dist_runtime.cli import formats
from dist_runtime.cli import logs as log_files
from dist_runtime.cli.selection import Opened, choose, open_sweep, override_keys, split_words, sweeps_below
from dist_runtime.cli.status import as_json
from dist_runtime.errors import UsageError
from dist_runtime.scheduler.slurm import require_slurm
from dist_runtime.sweep import detach, overrides
from dist_runtime.sweep.cancel import await_stops, cancel_runs, refuse_a_copy
from dist_runtime.sweep.status import best, display
from dist_runtime.sweep.status.cut_short import why_cut_short
from dist_runtime.sweep.status.run_state import RunState
from dist_runtime.sweep.status.table import make_table
from dist_runtime.system import files
from dist_runtime.system.words import count_of

_MOST_ROWS = 50
_FOLDER = click.argument("folder", metavar="[DIR]", required=False)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (UsageError, files.DamagedRecord, OSError) as error:
            click.echo(f"Error: {display.printable(str(error))}", err=True)
            sys.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hydra-dist-launcher")
def main() -> None:
    """Look after sweeps of dist_slurm and dist_local.

    DIR is a sweep's folder, or one above it. By default it is the newest sweep below here.
    RUN is a run's number, a range such as 0-3, or an override such as lr=0.1.
    """
    logging.basicConfig(level=logging.INFO, format="%(message)s")


@main.command()
@_FOLDER
@click.option("--json", "in_json", is_flag=True, help="Print every run and attempt as JSON.")
@click.option(
    "--all", "shows_all", is_flag=True, help=f"List every run, and not the {_MOST_ROWS} that matter most."
)
def status(folder: str | None, in_json: bool, shows_all: bool) -> None:
    """Show where each run stands."""
    opened = open_sweep(folder)
    views = opened.sweep_state.look()
    if in_json:
        formats.print_json(as_json(opened, views))
        return
    click.echo(display.printable(str(opened.sweep_state.record.sweep_dir)))
    console = Console(width=None if sys.stdout.isatty() or "COLUMNS" in os.environ else 1000)
    if shared := display.shared_overrides(views):
        click.echo(display.printable(f"All runs: {' '.join(shared)}"))
    console.print(
        make_table(
            views,
            len(views) if shows_all else _MOST_ROWS,
            console.width,
            best.summary(opened.sweep_state.contents.search, views),
        )
    )
    for warning in (
        *display.warnings(views),
        *display.remarks(views),
        *filter(None, [why_cut_short(opened.sweep_state.record, views)]),
    ):
        click.echo(display.printable(warning))
    for problem in opened.problems_with(views):
        click.echo(display.printable(problem), err=True)


@main.command()
@_FOLDER
@click.option("--csv", "in_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "in_json", is_flag=True, help="Print JSON.")
@click.option("--history", is_flag=True, help="Give a row for each step of each run.")
@click.option(
    "--sort", "key", metavar="KEY", help="Sort by this column; from the highest with a minus before it."
)
def results(folder: str | None, in_csv: bool, in_json: bool, history: bool, key: str | None) -> None:
    """Print a row for each run: its overrides, last metrics, result and checkpoint."""
    from dist_runtime.cli.results import read_rows, sort_rows

    if in_csv and in_json:
        raise UsageError("Give --csv or --json, and not both.")
    rows = list(read_rows(folder, history=history))
    show = formats.print_csv if in_csv else formats.print_json if in_json else formats.print_table
    show(rows if key is None else sort_rows(rows, key))


@main.command("list")
@_FOLDER
def list_sweeps(folder: str | None) -> None:
    """List the sweeps below here, the newest last."""
    formats.print_table([_listed(each) for each in sweeps_below(Path(os.path.abspath(folder or ".")))])


@main.command()
@_FOLDER
def wait(folder: str | None) -> None:
    """Watch until no run is live.

    Meanwhile it submits what the site had no room for.
    Exits with 0 if all runs completed, 1 if any failed, and 3 if the rest were cancelled or never asked for.
    """
    _wait(open_sweep(folder))


@main.command()
@click.argument("words", metavar="[DIR] [RUN]", nargs=-1)
@click.option("--rank", type=click.IntRange(min=0), default=0, help="Whose output to show (0).")
@click.option("-f", "--follow", is_flag=True, help="Go on until the run ends.")
def logs(words: tuple[str, ...], rank: int, follow: bool) -> None:
    """Print a run's output.

    By default that of the first to fail, or else of one that runs.
    """
    opened, views = _chosen(words)
    view = log_files.most_telling(views)
    if len(views) > 1:
        click.echo(f"Showing run {view.index}, of {len(views)}. For another, give its number.", err=True)
    log_files.show(opened, view, rank, follow)


@main.command()
@click.argument("words", metavar="[DIR] [RUN...]", nargs=-1)
def cancel(words: tuple[str, ...]) -> None:
    """End runs for good, by default all. Each saves first if there is time."""
    opened, views = _chosen(words)
    if any(view.is_live for view in views):
        refuse_a_copy(opened.sweep_state, opened.sweep)
    cancelled = cancel_runs(opened.sweep_state, {view.index for view in views})
    where = display.printable(str(opened.sweep_state.record.sweep_dir))
    rest = "; the rest had ended before" * (len(cancelled) < len(views))
    click.echo(f"Cancelled {len(cancelled)} of {count_of(len(views), 'run')} in {where}{rest}")


@main.command()
@click.argument("words", metavar="[DIR] [RUN...] [KEY=VALUE...]", nargs=-1)
@click.option(
    "--set",
    "changes",
    metavar="KEY=VALUE",
    multiple=True,
    help="Change one of the app's own keys, such as steps=800. Completed runs go on too.",
)
@click.option("--failed", "only_failed", is_flag=True, help="Leave cancelled runs alone.")
@click.option("--new-code", is_flag=True, help="Use the code as it is now, and not the sweep's copy.")
@click.option("--wait", "waits", is_flag=True, help="Then wait, as `wait` does.")
def resume(
    words: tuple[str, ...], changes: tuple[str, ...], only_failed: bool, new_code: bool, waits: bool
) -> None:
    """Submit again the runs that failed or were cancelled.

    They go on from their checkpoints. Those that were never submitted go too.
    KEY=VALUE changes a launcher key for them, such as timeout_min=600. With any other key, it chooses runs.
    """
    from dist_runtime.sweep.resume import Request, is_launcher_key, replan
    from dist_runtime.sweep.submit.submitter import Submitter

    given = split_words(words)
    opened = open_sweep(given.folder)
    sweep_state, submitter = opened.sweep_state, Submitter(opened.sweep_state, opened.sweep)
    known = override_keys(views := sweep_state.look(asking=False))
    keys = {each: overrides.key_of(each) for each in given.pairs}
    both = [key for key in keys.values() if key in known and is_launcher_key(key)]
    if changes and both and not both[0].startswith("hydra."):
        raise UsageError(
            f"{both[0]} is a key of the app's and of the launcher's. Choose the runs by their numbers, and "
            f"write hydra.launcher.{both[0]}=VALUE to change the launcher."
        )
    pairs = [each for each, key in keys.items() if key in known and not is_launcher_key(key)]
    request = Request([each for each in given.pairs if each not in pairs], changes, new_code)
    with detach.quietly(sweep_state):
        await_stops(sweep_state, {view.index for view in choose(views, given.ranges, pairs)})
        views = choose(sweep_state.look(about_all=True), given.ranges, pairs)
        wanted = [
            view
            for view in views
            if not only_failed or view.state == "failed" or view.is_unsubmitted or view.is_halted
        ]
        if groups := replan(submitter, wanted, request):
            submitter.submit(groups)
        else:
            click.echo(f"Nothing to resume. {display.counts(views)}")
    if request.changes_anything and any(view.is_live and not view.is_unsubmitted for view in views):
        click.echo("Live runs go on as they were. To change them too, cancel them and then resume.")
    if waits or (sweep_state.is_local and groups):
        resumed = {run.index for group in groups for run in group.runs}
        _wait(opened, resumed if resumed and (changes or only_failed) else None)
    elif groups:
        click.echo(detach.farewell(sweep_state))


@main.command()
@_FOLDER
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="By default DIR/report.html."
)
def report(folder: str | None, output: Path | None) -> None:
    """Write a page with the results, a timeline per run and the goodput."""
    from dist_runtime.cli.report import render

    opened = open_sweep(folder)
    output = output or opened.sweep_state.record.sweep_dir / "report.html"
    files.write_bytes(output, render(opened, opened.sweep_state.look()).encode(errors="backslashreplace"))
    click.echo(display.printable(str(output)))


@main.command()
@click.argument("keys", metavar="[KEY=VALUE...]", nargs=-1)
@click.option(
    "--timeout", type=click.FloatRange(min=1), default=600, help="Seconds to wait for the job (600)."
)
@click.option(
    "--preset",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your launcher preset, such as conf/hydra/launcher/my_site.yaml.",
)
def doctor(keys: tuple[str, ...], timeout: float, preset: Path | None) -> None:
    """Say what this site does, check the packages, and rehearse a job: an all-reduce, a save and a requeue.

    KEY=VALUE sets a launcher key for that job, such as partition=gpu gpus_per_node=1.
    """
    from dist_runtime.cli.doctor import describe_packages, describe_site, rehearse

    for topic, finding in itertools.chain(describe_site(), describe_packages()):
        click.echo(f"{topic:<18} {finding}")
    click.echo(f"{'All-reduce':<18} ", nl=False)
    works, account = rehearse(keys, preset, timeout)
    click.echo(display.printable(f"works: {account}" if works else f"failed\n{account}"))
    if works:
        click.echo(f"{'Time limit':<18} works: the job was warned, saved, was requeued and went on")
    sys.exit(0 if works else 1)


def _chosen(words: tuple[str, ...]) -> tuple[Opened, list[RunState]]:
    given = split_words(words)
    opened = open_sweep(given.folder)
    return opened, choose(opened.sweep_state.look(), given.ranges, given.pairs)


def _listed(folder: Path) -> dict[str, str]:
    row = {"folder": os.path.join(".", os.path.relpath(folder))}
    try:
        opened = open_sweep(str(folder))
        sweep, views = opened.sweep, opened.sweep_state.look()
    except (files.DamagedRecord, OSError) as error:
        return row | {"runs": str(error)}
    return row | {
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(sweep.created)),
        "app": sweep.task_name,
        "over": " ".join(overrides.varying_keys([overrides.as_texts(view.run.overrides) for view in views])),
        "runs": display.counts(views),
    }


def _wait(opened: Opened, indices: set[int] | None = None) -> None:
    from dist_runtime.sweep.submit.submitter import Submitter
    from dist_runtime.sweep.watch import watch

    if any(view.is_live for view in opened.sweep_state.look(asking=False)):
        if opened.problems:
            raise UsageError(f"There is no telling when these runs end: {opened.problems[0]}")
        refuse_a_copy(opened.sweep_state, opened.sweep)
        if not opened.sweep_state.is_local:
            require_slurm()
    with detach.quietly(opened.sweep_state):
        views = watch(Submitter(opened.sweep_state, opened.sweep), indices)
    states = {view.state for view in views}
    if indices is None and (cut_short := why_cut_short(opened.sweep_state.record, views)):
        click.echo(cut_short)
    has_only_nan = indices is None and best.has_only_nan(opened.sweep_state.contents.search, views)
    if "failed" in states or opened.problems or has_only_nan:
        sys.exit(1)
    sys.exit(3 if "cancelled" in states or (indices is None and cut_short) else 0)

"""ray-ckpt build and explain: the commands that take a Serve application."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.store_options import AsJson, StorageOptions
from ray_ckpt.errors import ConfigError

if TYPE_CHECKING:
    from ray_ckpt.serve.targets import Target

App = Annotated[
    str, typer.Argument(help="An import path such as main:app, or a Serve config file.")
]
Arguments = Annotated[
    list[str] | None, typer.Argument(help="KEY=VALUE for an application builder.")
]
AppDir = Annotated[str, typer.Option(help="Where to look for the module, as in `serve run`.")]
WorkingDir = Annotated[str | None, typer.Option(help="As in `serve run`.")]
RuntimeEnv = Annotated[str | None, typer.Option(help="A YAML file, as in `serve run`.")]
RuntimeEnvJson = Annotated[str | None, typer.Option(help="As in `serve run`.")]
OtherStore = Annotated[str | None, typer.Option(help="Use this store, not the application's own.")]


def build(
    app: App,
    arguments: Arguments = None,
    app_dir: AppDir = ".",
    working_dir: WorkingDir = None,
    runtime_env: RuntimeEnv = None,
    runtime_env_json: RuntimeEnvJson = None,
    store: OtherStore = None,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Capture an application's snapshots, and exit once they are in the store."""
    changes = store_changes(store, storage_options)
    with loaded(app, arguments, app_dir, working_dir, runtime_env, runtime_env_json) as targets:
        from ray_ckpt.serve import apps

        results = apps.build(targets, changes)
    rows: list[dict[str, Any]] = []
    for application, deployment, result in results:
        info = {"origin": "cold", "reason": result} if isinstance(result, str) else result
        outcome = {"captured": "built", "restored": "present", "cold": "failed"}[info["origin"]]
        row: dict[str, Any] = {
            "application": application,
            "deployment": deployment,
            "outcome": outcome,
        }
        rows.append(row | {name: info.get(name) for name in ("key", "size", "reason")})
    if as_json:
        common.print_json(rows)
    else:
        header = ("application", "deployment", "outcome", "key")
        common.print_table(
            [name.upper() for name in header], [[row[n] or "-" for n in header] for row in rows]
        )
    if failed := [row for row in rows if row["outcome"] == "failed"]:
        for row in failed:
            print(f"ray-ckpt: {row['deployment']}: {row['reason']}", file=sys.stderr)
        raise typer.Exit(1)


def explain(
    app: App,
    arguments: Arguments = None,
    app_dir: AppDir = ".",
    working_dir: WorkingDir = None,
    runtime_env: RuntimeEnv = None,
    runtime_env_json: RuntimeEnvJson = None,
    store: OtherStore = None,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
) -> None:
    """Say whether this node would restore each deployment, and if not, why."""
    changes = store_changes(store, storage_options)
    with loaded(app, arguments, app_dir, working_dir, runtime_env, runtime_env_json) as targets:
        from ray_ckpt.engine import lifecycle
        from ray_ckpt.serve import apps

        results = apps.each(targets, changes, lifecycle.explain)
    if as_json:
        names = ("application", "deployment", "restores", "reason")
        common.print_json([dict(zip(names, (a, d, *it), strict=True)) for a, d, it in results])
    else:
        common.print_table(
            ("APPLICATION", "DEPLOYMENT", "RESTORES", "WHY"),
            [(a, d, "yes" if restores else "no", why) for a, d, (restores, why) in results],
        )
    if not all(restores for _, _, (restores, _) in results):
        raise typer.Exit(common.NOT_FOUND)


def store_changes(store: str | None, storage_options: str | None) -> dict[str, Any]:
    """The fields of a deployment's options that the command line replaces."""
    options = common.parse_options(store, storage_options)
    given = {"store": store, "storage_options": storage_options}
    return {name: getattr(options, name) for name, value in given.items() if value is not None}


@contextlib.contextmanager
def loaded(
    app: str,
    arguments: list[str] | None = None,
    app_dir: str = ".",
    working_dir: str | None = None,
    runtime_env: str | None = None,
    runtime_env_json: str | None = None,
) -> Iterator[list["Target"]]:
    """The applications that APP names, with a Ray cluster for ray_ckpt.serve.apps to use."""
    try:
        from ray_ckpt.serve import apps, targets
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This command needs Ray Serve ({error}). Run: pip install 'ray-ckpt[ray]'"
        ) from None
    found = targets.read(app, arguments or ())
    env = targets.runtime_env(runtime_env, runtime_env_json, working_dir)
    # Ray prints what its workers print, and our own output may be parsed.
    with contextlib.redirect_stdout(sys.stderr), apps.own_cluster(app_dir, env):
        yield found


def register(app: typer.Typer) -> None:
    app.command()(build)
    app.command()(explain)

"""ray-ckpt build and explain: the commands that take an application."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.store_options import AsJson, StorageOptions
from ray_ckpt.errors import ConfigError
from ray_ckpt.settings import Network, Options

if TYPE_CHECKING:
    from ray_ckpt.cli.models_file import ModelsFile
    from ray_ckpt.serve.commands.targets import Target

App = Annotated[
    str,
    typer.Argument(help="An import path such as main:app, a Serve config, or a file of models."),
]
Arguments = Annotated[
    list[str] | None, typer.Argument(help="KEY=VALUE for an application builder.")
]
AppDir = Annotated[str, typer.Option(help="Where to look for the module, as in `serve run`.")]
WorkingDir = Annotated[str | None, typer.Option(help="As in `serve run`.")]
RuntimeEnv = Annotated[str | None, typer.Option(help="A YAML file, as in `serve run`.")]
RuntimeEnvJson = Annotated[str | None, typer.Option(help="As in `serve run`.")]
OtherStore = Annotated[str | None, typer.Option(help="Use this store, not the application's own.")]
_AS_IN_START = "As given to `Engine.start`."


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
    if models := models_file(app, changes, arguments, working_dir, runtime_env, runtime_env_json):
        results = models.build()
    else:
        with loaded(app, arguments, app_dir, working_dir, runtime_env, runtime_env_json) as targets:
            from ray_ckpt.serve.commands import apps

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
    app: Annotated[str, typer.Argument(help="As for `build`, or the module:Class of an Engine.")],
    arguments: Arguments = None,
    app_dir: AppDir = ".",
    working_dir: WorkingDir = None,
    runtime_env: RuntimeEnv = None,
    runtime_env_json: RuntimeEnvJson = None,
    store: OtherStore = None,
    storage_options: StorageOptions = None,
    as_json: AsJson = False,
    args: Annotated[str, typer.Option(help="An Engine's args, as a JSON list.")] = "[]",
    kwargs: Annotated[str, typer.Option(help="An Engine's kwargs, as a JSON object.")] = "{}",
    version: Annotated[str | None, typer.Option(help=_AS_IN_START)] = None,
    depends_on: Annotated[list[str] | None, typer.Option(help=_AS_IN_START)] = None,
    ignore: Annotated[list[str] | None, typer.Option(help=_AS_IN_START)] = None,
    network: Annotated[Network, typer.Option(help=_AS_IN_START)] = "host",
) -> None:
    """Say whether this node would restore each deployment, or an Engine, and if not, why."""
    from ray_ckpt.cli import engine_class
    from ray_ckpt.lifecycle import startup

    changes = store_changes(store, storage_options)
    for_serve = arguments or working_dir or runtime_env or runtime_env_json
    for_engine = (args, kwargs, network) != ("[]", "{}", "host") or version or depends_on or ignore
    if models := models_file(app, changes, for_serve, for_engine):
        results = models.explain()
    elif not for_serve and (cls := engine_class.find(app, app_dir)):
        options = Options.parse(
            version=version,
            depends_on=depends_on or (),
            ignore=ignore or (),
            network=network,
            **changes,
        )
        results = [("-", cls.__name__, engine_class.explain(app, cls, args, kwargs, options))]
    elif for_engine:
        raise ConfigError(
            "--args, --kwargs, --version, --depends-on, --ignore and --network describe an Engine, "
            f"and {app} is no class that can be imported from {app_dir}. A deployment has its own."
        )
    else:
        with loaded(app, arguments, app_dir, working_dir, runtime_env, runtime_env_json) as targets:
            from ray_ckpt.serve.commands import apps

            results = apps.each(targets, changes, startup.explain)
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


def models_file(app: str, changes: dict[str, Any], *others: object) -> "ModelsFile | None":
    """None if APP is not for `ray-ckpt serve`. `others` are the options that do not apply to it."""
    if not os.path.isfile(app):
        return None
    from ray_ckpt.cli.models_file import ModelsFile
    from ray_ckpt.gateway.config import is_models_file

    if not is_models_file(app):
        return None
    if any(others):
        raise ConfigError(f"{app} gives its own arguments, environment and options.")
    return ModelsFile(app, changes)


@contextlib.contextmanager
def loaded(
    app: str,
    arguments: list[str] | None = None,
    app_dir: str = ".",
    working_dir: str | None = None,
    runtime_env: str | None = None,
    runtime_env_json: str | None = None,
) -> Iterator[list["Target"]]:
    """The applications that APP names, with a Ray cluster to run them on."""
    try:
        from ray_ckpt.serve.commands import apps, targets
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"This command needs Ray Serve ({error}). Run: pip install 'ray-ckpt[ray]'"
        ) from None
    found = targets.read(app, arguments or ())
    env = targets.runtime_env(runtime_env, runtime_env_json, working_dir)
    # Ray forwards its workers' output to stdout, which would corrupt --json.
    with contextlib.redirect_stdout(sys.stderr), apps.own_cluster(app_dir, env):
        yield found


def register(app: typer.Typer) -> None:
    app.command()(build)
    app.command()(explain)

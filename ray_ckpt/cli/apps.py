"""ray-ckpt build and explain: the commands that take an application."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.setting_flags import read_flags, with_flags
from ray_ckpt.cli.store_options import AsJson
from ray_ckpt.errors import ConfigError
from ray_ckpt.settings import OPTIONS, Options

if TYPE_CHECKING:
    from ray_ckpt.cli.models_file import ModelsFile
    from ray_ckpt.serve.commands.targets import Target

App = Annotated[
    str, typer.Argument(help="An import path such as main:app, a Serve config, or a models file.")
]
Arguments = Annotated[
    list[str] | None, typer.Argument(help="KEY=VALUE for an application builder.")
]
AppDir = Annotated[str, typer.Option(help="Where to look for the module, as in `serve run`.")]
WorkingDir = Annotated[str | None, typer.Option(help="As in `serve run`.")]
RuntimeEnv = Annotated[str | None, typer.Option(help="A YAML file, as in `serve run`.")]
RuntimeEnvJson = Annotated[str | None, typer.Option(help="As in `serve run`.")]


# A build always captures, so it has no --mode.
@with_flags({name: field for name, field in OPTIONS.items() if name != "mode"})
def build(
    app: App,
    arguments: Arguments = None,
    app_dir: AppDir = ".",
    working_dir: WorkingDir = None,
    runtime_env: RuntimeEnv = None,
    runtime_env_json: RuntimeEnvJson = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Capture an application's snapshots, and exit once they are in the store.

    An option such as --store overrides the application's own.
    """
    changes = read_flags(flags, OPTIONS)
    serve_flags = arguments, working_dir, runtime_env, runtime_env_json
    if models := models_file(app, changes, *serve_flags):
        results = models.build()
    else:
        with loaded(app, app_dir, *serve_flags) as targets:
            from ray_ckpt.serve.commands import apps

            results = apps.build(targets, changes)
    rows = [_build_row(*result) for result in results]
    if as_json:
        common.print_json(rows)
    else:
        header = ("application", "deployment", "outcome", "key")
        cells = [[row[name] or "-" for name in header] for row in rows]
        common.print_table([name.upper() for name in header], cells)
    if failed := [row for row in rows if row["outcome"] == "failed"]:
        for row in failed:
            print(f"ray-ckpt: {row['deployment']}: {row['reason']}", file=sys.stderr)
        raise typer.Exit(1)


def _build_row(application: str, deployment: str, result: dict[str, Any] | str) -> dict[str, Any]:
    """`result` has the fields of CheckpointInfo, or is the reason why the start failed."""
    info = {"origin": "cold", "reason": result} if isinstance(result, str) else result
    outcome = {"captured": "built", "restored": "present", "cold": "failed"}[info["origin"]]
    details = {name: info.get(name) for name in ("key", "size", "reason")}
    return {"application": application, "deployment": deployment, "outcome": outcome, **details}


@with_flags(OPTIONS)
def explain(
    app: Annotated[str, typer.Argument(help="As for `build`, or the module:Class of an Engine.")],
    arguments: Arguments = None,
    app_dir: AppDir = ".",
    working_dir: WorkingDir = None,
    runtime_env: RuntimeEnv = None,
    runtime_env_json: RuntimeEnvJson = None,
    as_json: AsJson = False,
    args: Annotated[str, typer.Option(help="An Engine's args, as a JSON list.")] = "[]",
    kwargs: Annotated[str, typer.Option(help="An Engine's kwargs, as a JSON object.")] = "{}",
    **flags: Any,
) -> None:
    """Say whether this node would restore each deployment, or an Engine, and if not, why.

    An option such as --store overrides the application's own. Give an Engine's options in full.
    """
    from ray_ckpt.cli import engine_class
    from ray_ckpt.lifecycle import startup

    changes = read_flags(flags, OPTIONS)
    serve_flags = arguments, working_dir, runtime_env, runtime_env_json
    for_engine = (args, kwargs) != ("[]", "{}")
    if models := models_file(app, changes, *serve_flags, for_engine):
        results = models.explain()
    elif not any(serve_flags) and (cls := engine_class.find(app, app_dir)):
        options = Options().updated(changes)
        results = [("-", cls.__name__, engine_class.explain(app, cls, args, kwargs, options))]
    elif for_engine:
        raise ConfigError(
            f"--args and --kwargs describe an Engine, and {app} is no class that can be imported "
            f"from {app_dir}. A deployment has its own arguments."
        )
    else:
        with loaded(app, app_dir, *serve_flags) as targets:
            from ray_ckpt.serve.commands import apps

            results = apps.each(targets, changes, startup.explain)
    rows = [(application, deployment, *answer) for application, deployment, answer in results]
    if as_json:
        names = ("application", "deployment", "restores", "reason")
        common.print_json([dict(zip(names, row, strict=True)) for row in rows])
    else:
        cells = [(*where, "yes" if restores else "no", why) for *where, restores, why in rows]
        common.print_table(("APPLICATION", "DEPLOYMENT", "RESTORES", "WHY"), cells)
    if not all(restores for _, _, restores, _ in rows):
        raise typer.Exit(common.NOT_FOUND)


def models_file(app: str, changes: dict[str, Any], *others: object) -> "ModelsFile | None":
    """Return None unless APP is a models file. `others` are flags that such a file refuses."""
    if not os.path.isfile(app):
        return None
    from ray_ckpt.cli.models_file import ModelsFile
    from ray_ckpt.gateway.config import is_models_file

    if not is_models_file(app):
        return None
    if any(others):
        raise ConfigError(f"{app} gives its own arguments and environment.")
    return ModelsFile(app, changes)


@contextlib.contextmanager
def loaded(
    app: str,
    app_dir: str,
    arguments: list[str] | None,
    working_dir: str | None,
    runtime_env: str | None,
    runtime_env_json: str | None,
) -> Iterator[list["Target"]]:
    """Yield the Serve applications that APP names, while a Ray cluster of our own is running."""
    with common.importing_extra("ray", "This command needs Ray Serve"):
        from ray_ckpt.serve.commands import apps, targets
    found = targets.read(app, arguments or ())
    env = targets.runtime_env(runtime_env, runtime_env_json, working_dir)
    # Ray forwards its workers' output to stdout, which would corrupt --json.
    with contextlib.redirect_stdout(sys.stderr), apps.own_cluster(app_dir, env):
        yield found

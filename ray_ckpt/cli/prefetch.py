"""ray-ckpt prefetch: fills the node cache of this node, or of every node of a Ray cluster."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from ray_ckpt.cli import apps as app_options
from ray_ckpt.cli import store_options as common
from ray_ckpt.errors import ConfigError, NoSnapshot

if TYPE_CHECKING:
    from ray_ckpt.store.prefetch import Request, Result


def prefetch(
    what: Annotated[
        str,
        typer.Argument(metavar="KEY|APP", help="A key, or an APP as for `build`."),
    ],
    arguments: app_options.Arguments = None,
    cluster: Annotated[
        bool, typer.Option("--cluster", help="On every node of the running Ray cluster.")
    ] = False,
    address: Annotated[str | None, typer.Option(help="That cluster's address.")] = None,
    resource: Annotated[
        str | None, typer.Option(help="Only on its nodes that have this resource, such as GPU.")
    ] = None,
    app_dir: app_options.AppDir = ".",
    working_dir: app_options.WorkingDir = None,
    runtime_env: app_options.RuntimeEnv = None,
    runtime_env_json: app_options.RuntimeEnvJson = None,
    store: common.Store = None,
    storage_options: common.StorageOptions = None,
    as_json: common.AsJson = False,
) -> None:
    """Download a snapshot into the node cache and check it, ahead of the first replica."""
    from ray_ckpt.store.prefetch import fill_cache

    if not cluster and (address or resource):
        raise ConfigError("--address and --resource go with --cluster.")
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    results: list[Result] = []
    changes = app_options.store_changes(store, storage_options)
    for_serve = arguments, working_dir, runtime_env, runtime_env_json
    if models := app_options.models_file(what, changes, *for_serve):
        try:
            requests = models.requests()
        except NoSnapshot as error:
            raise common.fail(common.NOT_FOUND, f"Nothing to prefetch: {error}") from None
        results = [] if cluster else list(map(fill_cache, requests))
    elif os.path.isfile(what) or "." in what or ":" in what:
        load_args = arguments, app_dir, working_dir, runtime_env, runtime_env_json
        with app_options.loaded(what, *load_args) as targets:
            from ray_ckpt.serve.commands import apps
            from ray_ckpt.serve.commands.prefetch import fill_here, request_for

            try:
                if cluster:
                    requests = [one for _, _, one in apps.each(targets, changes, request_for)]
                else:
                    results = [result for _, _, result in apps.each(targets, changes, fill_here)]
            except NoSnapshot as error:
                raise common.fail(common.NOT_FOUND, f"Nothing to prefetch: {error}") from None
    elif arguments:
        raise ConfigError("Give one key at a time.")
    else:
        requests = [_request(what, store, storage_options)]
        if not cluster:
            results = [fill_cache(request) for request in requests]
    if cluster:
        results = _fill_cluster(requests, address, resource)
    _report(results, as_json)


def _request(reference: str, store: str | None, storage_options: str | None) -> "Request":
    """Choose the newest snapshot that matches.

    Each node authenticates it with its own sealing key.
    """
    from ray_ckpt.store.inventory import select
    from ray_ckpt.store.prefetch import Request

    with common.opened(store, storage_options) as repository:
        items = select(repository.catalog, reference)
    item = next((item for item in items if item.state == "ready"), items[0])
    if item.state != "ready":
        status = common.DAMAGED if item.state == "damaged" else common.NOT_FOUND
        raise common.fail(status, f"Snapshot {item.folder} is {item.state}.")
    options = common.parse_options(store, storage_options).storage_options
    return Request(store=repository.location.url, storage_options=options, key=item.key, id=item.id)


def _fill_cluster(requests: list["Request"], address: str, resource: str | None) -> list["Result"]:
    try:
        from ray_ckpt.serve.commands.prefetch import fill_cluster
    except ModuleNotFoundError:
        raise ConfigError("--cluster needs Ray. Run: pip install 'ray-ckpt[ray]'") from None
    return fill_cluster(requests, address, resource)


def _report(results: list["Result"], as_json: bool) -> None:
    if as_json:
        common.print_json(results)
    else:
        common.print_table(
            ("NODE", "KEY", "ID", "RESULT"),
            [(o.node, o.key, o.id, o.problem or f"ready ({o.tier})") for o in results],
        )
    if causes := [result.cause for result in results if result.cause]:
        statuses = {"config": 2, "miss": common.NOT_FOUND, "damaged": common.DAMAGED}
        raise typer.Exit(statuses.get(causes[0], 1))


def register(app: typer.Typer) -> None:
    app.command()(prefetch)

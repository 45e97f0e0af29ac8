"""ray-ckpt prefetch."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from ray_ckpt.cli import apps as app_options
from ray_ckpt.cli import store_options as common
from ray_ckpt.errors import ConfigError, NoSnapshot

if TYPE_CHECKING:
    from ray_ckpt.store.checking import Order, Outcome


def prefetch(
    what: Annotated[
        str,
        typer.Argument(
            metavar="KEY|APP", help="A key, an import path such as main:app, or a Serve config."
        ),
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
    from ray_ckpt.store.checking import fill

    if not cluster and (address or resource):
        raise ConfigError("--address and --resource go with --cluster.")
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    outcomes: list[Outcome] = []
    if os.path.isfile(what) or "." in what or ":" in what:
        changes = app_options.store_changes(store, storage_options)
        how = arguments, app_dir, working_dir, runtime_env, runtime_env_json
        with app_options.loaded(what, *how) as targets:
            from ray_ckpt.serve import apps
            from ray_ckpt.serve.prefetch import fill_here, order_for

            try:
                if cluster:
                    orders = [order for _, _, order in apps.each(targets, changes, order_for)]
                else:
                    outcomes = [outcome for _, _, outcome in apps.each(targets, changes, fill_here)]
            except NoSnapshot as error:
                raise common.fail(common.NOT_FOUND, f"Nothing to prefetch: {error}") from None
    elif arguments:
        raise ConfigError("Give one key at a time.")
    else:
        orders = [_order(what, store, storage_options)]
        if not cluster:
            outcomes = [fill(order) for order in orders]
    if cluster:
        outcomes = _fill_cluster(orders, address, resource)
    _report(outcomes, as_json)


def _order(reference: str, store: str | None, storage_options: str | None) -> "Order":
    """The newest snapshot that matches. Each node decides with its own key whether to trust it."""
    from ray_ckpt.store.checking import Order
    from ray_ckpt.store.inventory import select

    with common.opened(store, storage_options) as repository:
        items = select(repository.catalog, reference)
    item = next((item for item in items if item.state == "ready"), items[0])
    if item.state != "ready":
        status = common.DAMAGED if item.state == "damaged" else common.NOT_FOUND
        raise common.fail(status, f"Snapshot {item.folder} is {item.state}.")
    options = common.parse_options(store, storage_options).storage_options
    return Order(store=repository.location.url, storage_options=options, key=item.key, id=item.id)


def _fill_cluster(orders: list["Order"], address: str, resource: str | None) -> list["Outcome"]:
    try:
        from ray_ckpt.serve.prefetch import fill_cluster
    except ModuleNotFoundError:
        raise ConfigError("--cluster needs Ray. Run: pip install 'ray-ckpt[ray]'") from None
    return fill_cluster(orders, address, resource)


def _report(outcomes: list["Outcome"], as_json: bool) -> None:
    if as_json:
        common.print_json(outcomes)
    else:
        common.print_table(
            ("NODE", "KEY", "ID", "RESULT"),
            [(o.node, o.key, o.id, o.problem or f"ready ({o.tier})") for o in outcomes],
        )
    if causes := [outcome.cause for outcome in outcomes if outcome.cause]:
        statuses = {"config": 2, "miss": common.NOT_FOUND, "damaged": common.DAMAGED}
        raise typer.Exit(statuses.get(causes[0], 1))


def register(app: typer.Typer) -> None:
    app.command()(prefetch)

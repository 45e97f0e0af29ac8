"""Tries the configured store and node cache as a replica would, for `doctor`."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from logging.handlers import BufferingHandler

from ray_ckpt import Engine, settings
from ray_ckpt.errors import CheckpointError, NoSnapshot, StoreError
from ray_ckpt.node import private
from ray_ckpt.settings import Options
from ray_ckpt.store.chunks.collector import take_back
from ray_ckpt.store.inventory import select
from ray_ckpt.store.repository import Repository

_NO_SUCH_KEY = "0" * 32
Environment = dict[str, str] | None


class StoreTrial:
    def __init__(self, options: Options) -> None:
        self.options, self._writable = options, False
        self.repository = Repository(options.effective_store, options.storage_options)
        self._log = BufferingHandler(1000)  # the results repeat its warnings, so they are not shown
        logging.getLogger("ray_ckpt").addHandler(self._log)

    def is_empty(self) -> bool:
        for snapshot in self.repository.candidates(_NO_SUCH_KEY):
            snapshot.close()
        return not self.repository.catalog.all_keys()

    def require_sealing_key(self) -> None:
        """Without it a node can neither restore from a sealed store nor write to it."""
        self.repository.catalog.refuse_unsealed(_NO_SUCH_KEY)

    def write_problem(self) -> str | None:
        try:
            self.repository.draft(_NO_SUCH_KEY, 1).abort()
        except CheckpointError as error:
            return str(error)
        self._writable = True
        return None

    def round_trip(
        self, probe: str, capture_env: Environment = None, restore_env: Environment = None
    ) -> str:
        """A real capture and restore, since `criu check` passes on versions that do not work."""
        with ExitStack() as cleanup:
            scratch = tempfile.TemporaryDirectory(
                prefix="doctor-", dir=private.local_folder(settings.cache_dir())
            )
            folder = cleanup.enter_context(scratch)
            store, options = self.options.effective_store, self.options.storage_options
            if not self._writable:
                store, options = f"{folder}/store", {}
                # The cache may be in a place where a store without a key is refused.
                cleanup.enter_context(_environment({"RAY_CKPT_KEY": os.urandom(32).hex()}))
            repository = Repository(store, options)
            # The folder's random name gives this run a key that no other has.
            target = f"ray_ckpt.cli.probe:{probe}"
            start = partial(Engine.start, target, [folder], store=store, storage_options=options)
            with _environment(capture_env), start(mode="auto") as first:
                if first.info.origin != "captured" or not (key := first.info.key):
                    raise CheckpointError(first.info.reason)
                cleanup.callback(_remove, repository, key)
                token = first.call("canary")
            try:
                for item in select(repository.catalog, key):  # so that it is read from the store
                    repository.forget(key, item.id)
            except NoSnapshot:  # the upload failed, which a replica only logs
                said = [record.getMessage() for record in self._log.buffer]
                raise StoreError(said[-1] if said else "the store lost the snapshot") from None
            with _environment(restore_env), start(mode="require") as second:
                if second.call("canary") != token:
                    raise CheckpointError("the restored process lost its state. Report this.")
                where = repository.location if self._writable else "a temporary store"
                return f"captured into {where}, restored in {second.info.timings['total']:.2f} s"


def _remove(repository: Repository, key: str) -> None:
    with suppress(CheckpointError):  # `gc` removes what is left
        for item in select(repository.catalog, key):
            repository.forget(key, item.id)
            repository.catalog.remove(item.folder)
            take_back(repository.catalog, [item.id])


@contextmanager
def _environment(changes: Environment) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes or {}}
    os.environ.update(changes or {})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value

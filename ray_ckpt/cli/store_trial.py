"""Tries the configured store and node cache as a replica would, for `ray-ckpt doctor`."""

import logging
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from logging.handlers import BufferingHandler
from unittest.mock import patch

from ray_ckpt import Engine, settings
from ray_ckpt.errors import CheckpointError, NoSnapshot, StoreError
from ray_ckpt.node import private
from ray_ckpt.settings import Options
from ray_ckpt.store.chunks.collector import delete_chunks_written_by
from ray_ckpt.store.inventory import select
from ray_ckpt.store.repository import Repository

_NO_SUCH_KEY = "0" * 32


class StoreTrial:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._writable = False
        self.repository = Repository(options.effective_store, options.storage_options)
        # Collect ray-ckpt's warnings instead of showing them, since the results repeat them.
        self._log = BufferingHandler(1000)
        logging.getLogger("ray_ckpt").addHandler(self._log)

    def is_empty(self) -> bool:
        """Look up a snapshot as a replica would, and return whether the store has none at all."""
        for snapshot in self.repository.candidates(_NO_SUCH_KEY):
            snapshot.close()
        return not self.repository.catalog.all_keys()

    def require_sealing_key(self) -> None:
        """Raise StoreError if the store is sealed and this node has no sealing key."""
        self.repository.catalog.refuse_unsealed(_NO_SUCH_KEY)

    def write_problem(self) -> str | None:
        """Say why no snapshot can be written to the store, or return None if one can."""
        try:
            self.repository.draft(_NO_SUCH_KEY, 1).abort()
        except CheckpointError as error:
            return str(error)
        self._writable = True
        return None

    def round_trip(
        self, probe: str, capture_env: Mapping[str, str] = {}, restore_env: Mapping[str, str] = {}
    ) -> str:
        """Capture and restore a class of cli/probe.py, and return a line that describes the result.

        Only a real attempt will do, since `criu check` also passes on versions that do not work.
        """
        with ExitStack() as cleanup:
            scratch = tempfile.TemporaryDirectory(
                prefix="doctor-", dir=private.local_folder(settings.cache_dir())
            )
            folder = cleanup.enter_context(scratch)
            store = self.options.effective_store
            options = self.options.storage_options
            if not self._writable:
                store = f"{folder}/store"
                options = {}
                # Use a sealing key, or a store inside the cache's folder may be refused.
                cleanup.enter_context(
                    patch.dict(os.environ, {"RAY_CKPT_KEY": os.urandom(32).hex()})
                )
            repository = Repository(store, options)
            # The folder's random name gives this run a lookup key that no other has.
            target = f"ray_ckpt.cli.probe:{probe}"
            start = partial(Engine.start, target, [folder], store=store, storage_options=options)
            with patch.dict(os.environ, capture_env), start(mode="auto") as first:
                if first.info.origin != "captured" or not (key := first.info.key):
                    raise CheckpointError(first.info.reason)
                cleanup.callback(_remove, repository, key)
                token = first.call("canary")
            try:
                # Drop the cached copy, so that the restore reads from the store.
                for item in select(repository.catalog, key):
                    repository.forget(key, item.id)
            except NoSnapshot:  # The upload failed, which a replica only logs.
                said = [record.getMessage() for record in self._log.buffer]
                raise StoreError(said[-1] if said else "the store lost the snapshot") from None
            with patch.dict(os.environ, restore_env), start(mode="require") as second:
                if second.call("canary") != token:
                    raise CheckpointError(
                        "the restored process lost its state.", fix="Report this."
                    )
                where = repository.location if self._writable else "a temporary store"
                return f"captured into {where}, restored in {second.info.timings['total']:.2f} s"


def _remove(repository: Repository, key: str) -> None:
    with suppress(CheckpointError):  # If this fails, `ray-ckpt gc` removes what is left.
        for item in select(repository.catalog, key):
            repository.forget(key, item.id)
            repository.catalog.remove(item.folder)
            delete_chunks_written_by(repository.catalog, [item.id])

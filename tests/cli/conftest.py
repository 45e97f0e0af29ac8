from tests.store.conftest import cli, node, store
from tests.support.s3 import bucket, s3_server

__all__ = ["bucket", "cli", "node", "s3_server", "store"]

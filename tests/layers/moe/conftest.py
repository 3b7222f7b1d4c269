from tests.layers.parallel.conftest import (
    host_kit,  # noqa: F401
    storage_kit,  # noqa: F401
)

from tests.layers.parallel.conftest import host_kit, storage_kit  # noqa: F401

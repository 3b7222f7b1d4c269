def pytest_ignore_collect(config):
    """These tests change Paddle for good, so they run only by themselves, as `make test-serving` does it."""
    return None if str(config.option.confcutdir).endswith("serving") else True

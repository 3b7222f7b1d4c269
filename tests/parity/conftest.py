import itertools

import pytest

from tests.cli.conftest import qlayers as qlayers
from tests.layers.parallel.conftest import host_kit as host_kit
from tests.parity.models import tokens


@pytest.fixture
def recorded(tmp_path):
    """Records one call of a model, and returns the file."""
    paths = (tmp_path / f"{number}.safetensors" for number in itertools.count())

    def record(kit, model, *inputs, **options):
        with kit.ql.record(model, path := next(paths), **options):
            model(*inputs or [tokens(kit)])
        return path

    return record

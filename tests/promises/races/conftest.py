from contextlib import closing

import pytest

from tests.promises.races.harness import Database


@pytest.fixture(scope="module")
def database(postgres):
    with closing(Database(postgres.new_database())) as database:
        yield database

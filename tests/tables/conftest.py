import pytest

from airflow_llm_provider.storage import Storage
from airflow_llm_provider.tables import read_table


@pytest.fixture
def read(tmp_path):
    """Read the test's folder, after writing a file to it if one is given."""

    def read(name=None, content=""):
        if name:
            Storage().write(f"{tmp_path}/{name}", content.encode() if isinstance(content, str) else content)
        return read_table(Storage(), [str(tmp_path)])

    return read

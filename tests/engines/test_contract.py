import pytest

from tests.support.contract import FAKE, check_contract


@pytest.mark.parametrize("kind", FAKE)
def test_an_engine_starts_answers_refuses_survives_a_crash_and_leaves_nothing(kind, tmp_path):
    check_contract(FAKE[kind], tmp_path)

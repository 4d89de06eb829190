import pytest

from kbench.families.check.values import private_random


@pytest.fixture(autouse=True)
def same_draws():
    """Or the values that a test checks on would depend on the tests before it."""
    private_random.seed(0)

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.random.default_generator.manual_seed(0)

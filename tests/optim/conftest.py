import pytest


@pytest.fixture(params=[True, False], ids=["static", "dynamic"])
def static(request):
    return request.param

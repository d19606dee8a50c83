"""array-api-strict refuses to mix devices, and anything beyond the standard."""

import array_api_strict as xp
import pytest
from cases import CALLS, OPTIONS, each, options_on
from harness import assert_close

pytestmark = pytest.mark.needs("strict")


def has_argmax(device):
    try:
        return xp.argmax(xp.zeros(1, device=device)) == 0
    except ValueError:
        return False


@each(CALLS)
@pytest.mark.parametrize("device", xp.__array_namespace_info__().devices(), ids=str)
def test_every_device_with_only_the_required_parts_of_the_standard(backend, name, device):
    if name.startswith(("sample", "filter", "top", "penalties")) and not has_argmax(device):
        pytest.xfail("array-api-strict's own argmax and argsort raise on this device")
    flags = {"boolean_indexing": False, "data_dependent_shapes": False, "enabled_extensions": ()}
    with xp.ArrayAPIStrictFlags(api_version="2024.12", **flags):
        options = options_on(lambda array: xp.asarray(array, device=device))
        result = backend.run(lambda x: CALLS[name](x, options), options["other"])
    assert_close(result, CALLS[name](OPTIONS["other"], OPTIONS), rtol=1e-5, atol=1e-7)

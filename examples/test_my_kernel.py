import pytest
from numpy_kernel import backend

from compressor_ref.testing import assert_conforms, cases


@pytest.mark.parametrize("case", cases())
def test_kernel(case):
    assert_conforms(backend, case)

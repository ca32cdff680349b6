"""A gain is sure only beyond the error of the work that changed."""

import pytest

from jaxplace._cost import gains
from jaxplace._model import times
from jaxplace._model.sites import Site


def forecast(seconds, flops):
    part = times.TimeShare(times.ARITHMETIC, Site("train.py", 5), seconds, work="product")
    return times.Forecast(seconds, None, None, (1, 1), False, flops=flops, parts=[part])


def test_products_that_are_left_out_are_a_sure_gain_where_faster_ones_are_not():
    assert gains.is_sure(forecast(7, flops=7), forecast(6, flops=6))
    assert not gains.is_sure(forecast(7, flops=7), forecast(6, flops=7))
    assert not gains.is_sure(forecast(7, flops=7), forecast(7, flops=6))


def test_the_noise_in_measured_python_is_no_difference():
    def taking(python):
        parts = [
            times.TimeShare(times.HOST, Site(), python, work=times.PYTHON),
            times.TimeShare(times.MEMORY, Site(), 1.0),
        ]
        return times.Forecast(1 + python, None, None, (1, 1), False, parts=parts)

    assert gains.totals(taking(9.4), taking(8.7)) == pytest.approx((9.7, 9.7))
    assert gains.totals(taking(1.0), taking(8.7)) == pytest.approx((2.0, 9.7))

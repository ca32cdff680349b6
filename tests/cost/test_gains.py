"""A gain is sure only beyond the error of the work that changed."""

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

"""Columns that look like one type and are another."""

import numpy as np
import pandas as pd
import pytest
from test_schema import features, infer, kind

from fmjax import InputError


@pytest.mark.parametrize("step", [2, 5])
@pytest.mark.parametrize("values", [40, 150])
def test_amounts_that_heap_on_round_numbers_keep_their_size(rng, step, values):
    amounts = rng.integers(20, 20 + values, 20_000)
    amounts = np.where(rng.random(20_000) < 0.3, amounts // step * step, amounts)
    encoder = infer(amounts[amounts != 33])
    size = features(encoder, [32, 33, 34])[:, 0]
    assert size[0] < size[1] == pytest.approx((size[0] + size[2]) / 2)


def test_jagged_counts_are_ids_unless_they_trend_or_the_name_is_a_measure(rng):
    jagged = np.ceil(30 * rng.lognormal(size=100)).astype(int)
    ids = np.arange(100).repeat(jagged)
    assert kind(ids) == "category, 100 levels"
    assert kind(ids, "age").startswith("number")
    trend = np.ceil(jagged**0.5 * 1.05 ** np.arange(100)).astype(int)
    assert kind(np.arange(100).repeat(trend)).startswith("number")

"""A dropped model is freed at once, so a loop of fits does not pile up tables and rows."""

import gc
import weakref

import pytest
from planted import clicks

import fmjax
from fmjax.training import driver

LOG = clicks(300)


@pytest.fixture
def learners(monkeypatch):
    """Weak references to the learners that run, with the garbage collector off."""
    made, run_epochs = [], driver.run_epochs

    def recorded(learner, *arguments):
        made.append(weakref.ref(learner))
        return run_epochs(learner, *arguments)

    monkeypatch.setattr(driver, "run_epochs", recorded)
    gc.disable()
    yield made
    gc.enable()


@pytest.mark.parametrize("solver", ["optax", "gibbs", "als"])
def test_a_fit_and_its_model_are_freed_without_the_garbage_collector(learners, solver):
    x, estimator = LOG[["user", "item"]], fmjax.FMClassifier(epochs=4, solver=solver)
    estimator.fit(x, LOG.clicked).predict(x)  # compiling makes cycles of its own
    learners.clear()
    model = weakref.ref(estimator.fit(x, LOG.clicked).model_)
    estimator.predict(x)
    del estimator
    assert learners and not any(alive() for alive in [model, *learners])

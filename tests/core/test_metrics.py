import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookcore import ConfigError
from hookcore._state.metrics import MetricRecorder
from hookcore.conformance._fixtures import On, dot_trainer, ones


class OnHost:
    def read(self, rows):
        return [list(map(float, row)) for row in rows]


steps = st.lists(
    st.tuples(st.integers(0, 9), st.floats(-1e3, 1e3), st.booleans()), min_size=1, max_size=40
)


@given(steps.filter(lambda it: any(weight for weight, _, _ in it)))
def test_means_do_not_depend_on_when_they_are_read(recorded):
    early, late = MetricRecorder(OnHost()), MetricRecorder(OnHost())
    for weight, value, is_read in recorded:
        for metrics in (early, late):
            metrics.unread.append([((("loss",), 1), [weight, value])])
        if is_read:
            early.read()
    assert early.state_dict() == late.state_dict()
    wanted = math.fsum(w * v for w, v, _ in recorded) / sum(w for w, _, _ in recorded)
    assert late.overall_mean("train/loss") == pytest.approx(wanted, abs=1e-9)


def test_memory_is_bounded_when_nothing_reads(any_kit):
    unread = On(after_train_iter=lambda trainer: len(trainer.metrics.unread))
    trainer = dot_trainer(any_kit, unread, default_hooks=False)
    trainer.fit(ones(2500), max_epochs=1)
    assert max(unread.seen) == 1024
    assert len(trainer.metrics.state_dict()["series"]["train/loss"][3]) == 256


def test_bad_names_and_values(any_kit):
    trainer = dot_trainer(any_kit)
    trainer.log({"accuracy": np.float32(0.5)})
    with pytest.raises(KeyError, match="Did you mean 'accuracy'"):
        trainer.metrics.latest("acuracy")
    with pytest.raises(ConfigError, match=r"'image'.*\(2, 2\).*probe"):
        trainer.log({"image": np.zeros((2, 2))})


def test_a_negative_weight_is_refused(any_kit):
    trainer = dot_trainer(any_kit, loss_fn=lambda model, x: {"loss": model(x).mean(), "weight": -1})
    with pytest.raises(ConfigError, match="not negative"):
        trainer.fit(ones(1), max_epochs=1)

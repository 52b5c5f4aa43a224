import pytest

from hookcore import ConfigError, schedules
from hookcore.conformance._fixtures import Stream, dot_trainer, ones
from hookcore.hooks import LrHook


@pytest.mark.parametrize(
    ("factor", "wanted"),
    [
        (schedules.constant(0.5), [0.5] * 6),
        (schedules.linear(4, final=0.2), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (schedules.polynomial(4), [1, 9 / 16, 4 / 16, 1 / 16, 0, 0]),
        (schedules.cosine(3), [1, 0.75, 0.25, 0, 0, 0]),
        (schedules.step(2), [1, 1, 0.1, 0.1, 0.01, 0.01]),
        (schedules.step([4, 1], 0.5), [1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        (schedules.warmup_stable_decay(5, warmup=2, decay=2), [0.5, 1, 1, 1, 0.5, 0]),
    ],
)
def test_values(factor, wanted):
    assert [factor(t) for t in range(6)] == pytest.approx(wanted)


def test_an_unknown_length_is_refused_before_training(any_kit):
    trainer = dot_trainer(any_kit, LrHook(factor=schedules.cosine()))
    with pytest.raises(ConfigError, match="total="):
        trainer.fit(Stream(ones(3)), max_epochs=1)
    assert trainer.step == 0


def test_a_negative_factor_is_refused(any_kit):
    with pytest.raises(ConfigError, match=r"factor\(2\) is -1"):
        dot_trainer(any_kit, LrHook(factor=lambda t: 1 - t)).fit(ones(3), max_epochs=1)

import pytest

from hookcore import ConfigError, Hook
from hookcore.conformance._fixtures import dot_trainer, ones
from hookcore.hooks import BackwardHook, EvalHook, LogHook


def hook_with(**members):
    return type("Mine", (Hook,), members)()


async def coroutine(self, trainer): ...


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (
            hook_with(after_train_itr=lambda self, trainer: 0),
            "Mine.after_train_itr.*after_train_iter",
        ),
        (hook_with(tear_down=lambda self, trainer: 0), "Mine.tear_down.*teardown"),
        (hook_with(on_epoch_end=lambda self, epoch, logs: 0), "on_epoch_end.*after_train_epoch"),
        (hook_with(after_solve=lambda self, solver: 0), "after_solve.*after_run"),
        (hook_with(after_iter=lambda self: 0), r"Mine.after_iter.*after_iter\(self, trainer\)"),
        (hook_with(on_error=lambda self, trainer: 0), r"on_error\(self, trainer, error\)"),
        (hook_with(after_run=coroutine), "async"),
        (hook_with(state_dict=lambda self: {}), "Mine has only one"),
        (hook_with(priority="soon"), "Mine has priority 'soon'.*HIGHEST"),
        (hook_with(priority=float("nan")), "priority nan"),
        (LogHook, r"LogHook is a class.*LogHook\(\)"),
        (print, "not a hook"),
    ],
)
def test_mistakes_are_refused_when_the_trainer_is_built(any_kit, hook, message):
    with pytest.raises(ConfigError, match=message):
        dot_trainer(any_kit, hook)


def test_hooks_that_cannot_share_a_trainer(any_kit):
    with pytest.raises(ConfigError, match="twice"):
        dot_trainer(any_kit, *[Hook()] * 2)
    with pytest.raises(ConfigError, match="both control the update"):
        dot_trainer(any_kit, BackwardHook(2), BackwardHook(clip_norm=1))


def test_helpers_and_unusual_but_valid_signatures_are_accepted(any_kit):
    class Mine(Hook):
        def after_train_iter(self, runner, extra=1):
            self.after_each_step(runner)

        def after_each_step(self, trainer):
            self.step = trainer.step

        def on_improvement(self, value): ...

    hook = Mine()
    dot_trainer(any_kit, hook).fit(ones(2), max_epochs=1)
    assert hook.step == 2


def test_triggered_stages_include_those_reached_by_falling_through():
    hook = hook_with(after_iter=lambda self, trainer: 0, teardown=lambda self, trainer: 0)
    wanted = ["after_train_iter", "after_val_iter", "after_predict_iter", "teardown", "after_iter"]
    assert hook.get_triggered_stages() == wanted
    assert Hook().get_triggered_stages() == []
    assert EvalHook("2 epochs").get_triggered_stages() == [
        "after_init",
        "before_run",
        "after_train_epoch",
    ]


def test_a_subclass_replaces_the_default(any_kit):
    class Quiet(LogHook): ...

    quiet = Quiet()
    assert [it for it in dot_trainer(any_kit, quiet).hooks if isinstance(it, LogHook)] == [quiet]
    assert dot_trainer(any_kit, default_hooks=False).hooks == ()

"""`OptunaHook`, with real studies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from hookcore import CheckpointError, Hook
from hookcore.conformance._expect import close, equal, raises
from hookcore.conformance._fixtures import Crash, On, crash_after, dot_trainer, ones
from hookcore.conformance._kit import Kit
from hookcore.conformance._ranks import on_ranks
from hookcore.conformance._scenario import scenario
from hookcore.conformance._tracked import needs, offline_trackers
from hookcore.hooks import MlflowHook, OptunaHook


def _study(*rates: float) -> Any:
    """Its trials have these learning rates, and are pruned once the loss is below -0.5."""
    needs("optuna")
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(lower=-0.5))
    for rate in rates:
        study.enqueue_trial({"lr": rate})
    return study


def _objective(kit: Kit, *hooks: Hook, **options: Any) -> Callable[[Any], float]:
    def objective(trial: Any) -> float:
        hook, lr = OptunaHook(trial, "val/loss"), trial.suggest_float("lr", 0, 1)
        dot_trainer(kit, hook, *hooks, lr=lr, **options).fit(ones(2), ones(1), max_epochs=4)
        return hook.values[-1]

    return objective


def _states(study: Any) -> list[str]:
    return [it.state.name for it in study.trials]


@scenario
def reports_and_prunes(kit: Kit, folder: Path) -> None:
    study, ends = _study(0.05, 0.2), On(after_run=lambda it: it.step, on_error=lambda *_: "error")
    study.optimize(_objective(kit, ends), 2)
    equal(_states(study), ["COMPLETE", "PRUNED"])
    close(study.trials[0].intermediate_values, {0: -0.1, 1: -0.2, 2: -0.3, 3: -0.4})
    close(study.trials[1].intermediate_values, {0: -0.4, 1: -0.8})
    equal(ends.seen, [8, 4], "the steps at which they ended")


@scenario
def a_repeated_trial_resumes(kit: Kit, folder: Path) -> None:
    study = _study(0.1, 0.1, 0.1)
    study.optimize(_objective(kit, crash_after(5), work_dir=folder), 1, catch=Crash)
    steps = On(after_train_iter=lambda it: it.step)
    study.optimize(_objective(kit, steps, work_dir=folder), 2)
    equal([_states(study), steps.seen], [["FAIL", "PRUNED", "PRUNED"], [5, 6]])
    for trial in study.trials[1:]:
        close(trial.intermediate_values, {0: -0.2, 1: -0.4, 2: -0.6})


@scenario
def another_trials_folder_is_refused(kit: Kit, folder: Path) -> None:
    def objective(trial: Any) -> float:
        trial.suggest_float("what the trainer cannot see", 0, 1)
        return _objective(kit, work_dir=folder)(trial)

    with raises(CheckpointError, "another trial's", "trial.number"):
        _study(0.05, 0.05).optimize(objective, 2)


@scenario
def a_tracked_run_has_ended_and_not_failed(kit: Kit, folder: Path) -> None:
    needs("mlflow")
    study = _study(0.2, 0.01)
    import optuna

    def prune(trainer: Any) -> None:
        raise optuna.TrialPruned

    with offline_trackers(folder):
        from mlflow import MlflowClient

        uri = f"sqlite:///{(folder / 'mlflow.db').as_posix()}"
        for hook in (On(), On(after_train_epoch=prune)):
            study.optimize(_objective(kit, MlflowHook(1, tracking_uri=uri), hook), 1)
        runs = MlflowClient(uri).search_runs(["0"], order_by=["attributes.start_time"])
    equal([it.info.status for it in runs], ["FINISHED"] * 2, "the tracked runs")
    close(runs[0].data.metrics["val/loss"], -0.8, "the loss at which it was pruned")
    equal(_states(study), ["PRUNED"] * 2)


def _search_on_a_rank(kit: Kit, rank: int) -> list[Any]:
    import optuna

    study, ends = _study(0.2, 0.05), []
    for lr in (0.2, 0.05):
        trainer = dot_trainer(kit, OptunaHook(None if rank else study.ask(), "val/loss"), lr=lr)
        try:
            trainer.fit(ones(4), ones(2), max_epochs=3)
            ends.append(("complete", trainer.step))
        except optuna.TrialPruned:
            ends.append(("pruned", trainer.step))
    return ends


@scenario
def all_ranks_are_pruned_at_one_step(kit: Kit, folder: Path) -> None:
    needs("optuna")
    equal(on_ranks(kit, _search_on_a_rank), [[("pruned", 4), ("complete", 6)]] * 2)

"""More than one loss and one optimizer."""

from pathlib import Path

from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import (
    dot_trainer,
    ones,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.conformance.scenarios.hook_contract.resume import Counter


@scenario
def registered_objects_are_saved(kit: Kit, folder: Path) -> None:
    def run(teacher_weight: float, count: int) -> list[float]:
        trainer = dot_trainer(kit, work_dir=folder)
        teacher, counter = kit.dot([teacher_weight]), Counter()
        counter.count = count
        trainer.register_state("teacher", teacher)
        trainer.register_state("counter", counter)
        trainer.fit(ones(1), max_epochs=1)
        return [trainer.to_numpy(teacher(kit.tensor(ones(1)[0]))).item(), counter.count]

    equal([run(7.0, 3), run(0.0, 0)], [[7.0, 3], [7.0, 3]])

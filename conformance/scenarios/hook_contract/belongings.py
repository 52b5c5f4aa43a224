"""What a run has written is not lost, displaced or leaked."""

from pathlib import Path

from hookcore.conformance._expect import equal
from hookcore.conformance._fixtures import (
    contents_of,
    dot_trainer,
    ones,
)
from hookcore.conformance._kit import Kit
from hookcore.conformance._scenario import scenario
from hookcore.hooks import (
    CsvLogHook,
)


@scenario
def no_secret_reaches_a_file(kit: Kit, folder: Path) -> None:
    config = {"hf_token": "s3cret", "url": "postgres://me:s3cret@db/x", "max_tokens": 8}
    trainer = dot_trainer(kit, CsvLogHook(1), work_dir=folder, config=config)
    trainer.fit(ones(1), max_epochs=1)
    equal(trainer.config, {"hf_token": "***", "url": "postgres://me:***@db/x", "max_tokens": 8})
    equal([name for name, it in contents_of(folder).items() if b"s3cret" in it], [], "the leaks")

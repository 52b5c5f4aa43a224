# The hooks of convnet.py, the same for every backend.
hooks:
  - {type: BackwardHook, clip_norm: 1.0}
  - {type: LrHook, factor: {type: cosine}, warmup: 10}
  - {type: ModelEmaHook, decay: 0.95, warmup: true}
  - {type: EvalHook, every: 100}
  - {type: CheckpointHook, every: 100, keep: 2, monitor: val/acc, mode: max}
  - {type: CsvLogHook, every: 50}

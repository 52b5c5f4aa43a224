"""One update of the transformer's moving average, against torch's AveragedModel."""

import timeit

from timing import interleave, one_core, show
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformer import DECAY, torch_parts

from hookcore.backends.torch import Trainer

if __name__ == "__main__":
    one_core()
    model = torch_parts()[0]
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    ours = Trainer(model, None, None).average_weights()
    updates = {
        "AveragedModel": lambda: theirs.update_parameters(model),
        "hookcore": lambda: ours.update(DECAY),
    }
    contenders = {
        name: lambda it=it: timeit.timeit(it, number=200) / 200 for name, it in updates.items()
    }
    show("An EMA update", interleave(contenders, 21))

"""One of the processes that tests/core/test_runs.py starts."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tl_jacobian as tj
from tests.core.test_runs import PROMPTS, RUNS
from tests.support import models

# As on a CUDA machine, where a bare call registers only NCCL, this group cannot take tensors on the CPU.
dist.init_process_group("cuda:gloo")
folder, rank, model = Path(sys.argv[1]), dist.get_rank(), models.build("gpt2")
for name, (function, _) in RUNS.items():
    for count in (7, 1):
        result = function(model, PROMPTS[:count], distributed=True, checkpoint=folder / f"run-{name}-{count}")
        result.save(folder / f"{name}-{count}-{rank}")
tj.layer_jacobians(model, PROMPTS, groups=3, distributed=True).save(folder / f"groups-{rank}")
try:
    tj.layer_jacobians(model, PROMPTS[rank:], distributed=True)
except ValueError as error:
    (folder / f"refusal-{rank}").write_text(str(error))
lens = tj.fit_jacobian_lens(model, PROMPTS, [1], 0, distributed=True)
torch.save(lens.jacobians[1], folder / f"lens-{rank}")


def fail_in_the_second_process(x, hook):
    passes.append(x.shape[1])
    if rank == 1 and x.shape[1] == 3:
        raise OSError("the disk is gone")


passes, many = [], models.prompts(9, *[3] * 2000)
with model.hooks(fwd_hooks=[("hook_embed", lambda x, hook: 2 * x), ("hook_embed", fail_in_the_second_process)]):
    for name, prompts in {"late": many, "early": [] if rank else PROMPTS}.items():
        try:
            tj.layer_jacobians(model, prompts, distributed=True)
        except Exception as error:
            (folder / f"{name}-{rank}").write_text(f"{type(error).__name__}: {error}")
(folder / f"passes-{rank}").write_text(str(len(passes)))
tj.layer_jacobians(model, PROMPTS, distributed=True).save(folder / f"afterwards-{rank}")
dist.destroy_process_group()

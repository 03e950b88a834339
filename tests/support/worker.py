"""One of the processes that tests/core/test_runs.py starts."""

import sys
from pathlib import Path

import torch.distributed as dist

import tl_jacobian as tj
from tests.core.test_runs import PROMPTS, RUNS
from tests.support import models

dist.init_process_group("gloo")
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
dist.barrier()
dist.destroy_process_group()

"""Takes any arguments, and prints a short curve. Under torchrun its ranks meet first."""

import os

if "TORCHELASTIC_RUN_ID" in os.environ:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    assert dist.get_world_size() == 8
    dist.destroy_process_group()

for epoch in range(1, 6):
    print(f"epoch {epoch} loss {1 / epoch:.3f} val_acc {1 - 0.5 / epoch:.3f}")

"""The entry point of compose's GPU workers. Without it, jobs would train on the CPU in silence."""

import os
import subprocess
import sys

#: A kernel must run on each card, as a build of torch may have none for a very new or old one.
_TRIAL = """
import torch
torch.cuda.init()
for card in range(torch.cuda.device_count()):
    try:
        torch.ones(1, device=card).item()
    except RuntimeError as error:
        if "no kernel image" in str(error):  # a card that is only busy or faulty is no reason
            raise SystemExit(f"it has no kernels for {torch.cuda.get_device_name(card)}")
"""


def main(command: list[str]) -> None:
    trial = subprocess.run([sys.executable, "-c", _TRIAL], stderr=subprocess.PIPE, text=True)
    if trial.returncode:
        cause = trial.stderr.strip().rpartition("\n")[2]
        sys.exit(
            f"mlsched: this image's torch cannot use the GPUs ({cause}). Update NVIDIA's driver, "
            "or build the image with TORCH_INDEX set to PyTorch's index for your driver's CUDA."
        )
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1:])

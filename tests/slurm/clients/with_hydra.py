import os
from pathlib import Path

import hydra


@hydra.main(version_base=None)
def main(config):
    Path(f"{config.rate}.result").write_text(os.environ["MLSCHED_JOB_ID"])
    print(f"step 1 loss {config.rate}")


if __name__ == "__main__":
    main()

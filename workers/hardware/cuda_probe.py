"""The job that `doctor --gpu` runs. It holds GPU memory, and checks it until it is ended.

python -m mlsched_workers.hardware.cuda_probe MIB
"""

import os
import sys
import time
import uuid

from .cuda_checkpoint import Refused, call

_CHECKED_BYTES = 1 << 20


def main(mib: int) -> None:
    call("cuInit", 0)
    device = call("cuDeviceGet", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", device))
    pattern, found = os.urandom(_CHECKED_BYTES), bytearray(_CHECKED_BYTES)
    call("cuMemcpyHtoD", address := call("cuMemAlloc", mib << 20), pattern, _CHECKED_BYTES)
    own = uuid.UUID(bytes=call("cuDeviceGetUuid", device).bytes)
    print(f"sees {call('cuDeviceGetCount')}, and uses GPU-{own}", flush=True)
    while True:
        call("cuMemcpyDtoH", found, address, _CHECKED_BYTES)
        if found != pattern:
            sys.exit("its GPU memory has changed")
        print("intact", flush=True)
        time.sleep(0.2)


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except (Refused, RuntimeError) as error:
        sys.exit(str(error))

"""A program that reads a buffer over and over on one core: `reader.py CPU BYTES`.

It answers each line of its input with the MB/s since the last, and ends when the input does.
"""

import os
import select
import sys
import time


def main() -> None:
    os.sched_setaffinity(0, {int(sys.argv[1])})
    buffer = bytearray(b"x") * int(sys.argv[2])
    passes, began = 0, time.perf_counter()
    while True:
        buffer.find(0)
        passes += 1
        if select.select([0], [], [], 0)[0]:
            if not os.read(0, 64):
                return
            now = time.perf_counter()
            os.write(1, f"{passes * len(buffer) / (now - began) / 1e6}\n".encode())
            passes, began = 0, now


if __name__ == "__main__":
    main()

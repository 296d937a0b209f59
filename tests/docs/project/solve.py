import time

import mlsched

for step in range(20):
    time.sleep(0.1)
    mlsched.report(step=step, loss=1)

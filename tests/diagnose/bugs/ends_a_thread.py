# kind: factory-without-device
import threading

import torch


def prefetch():
    offset = torch.ones(2)  # cause
    return torch.ones(2).cuda() + offset


thread = threading.Thread(target=prefetch)
thread.start()
thread.join()

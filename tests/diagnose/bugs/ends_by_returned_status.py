# kind: factory-without-device
import logging
import sys

import torch


def train():
    offset = torch.ones(2)  # cause
    return torch.ones(2).cuda() + offset


def main():
    try:
        train()
    except RuntimeError:
        logging.exception("training failed")
        return 2
    return 0


sys.exit(main())
